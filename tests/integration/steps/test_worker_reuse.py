"""Reuse of joblib workers between `map` calls while modules or the environment change."""


def test_map_does_not_reuse_workers_with_stale_code(script):
    script.write_file("tools.py", "def scale(x): return x * 2")
    result = script("""
        import importlib, pathlib, sys, warnings, tools
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        def scaled(n_jobs): return nbcheckpoint.map(tools.scale, [1], n_jobs)
        with __import__("joblib").parallel_config(backend="multiprocessing"): y = scaled(2)
        pathlib.Path("tools.py").write_text("def scale(x): return x * 30")
        with warnings.catch_warnings(record=True) as caught:  # It has not been reloaded.
            y += nbcheckpoint.map(tools.scale, [2], 2)
        y += nbcheckpoint.map(tools.scale, [2]) + ["`tools.scale` differed" in str(caught[0])]
        importlib.reload(tools)
        y += scaled(2) + scaled(1)
    """)
    assert result.y == [2, 60, 4, True, 30, 30]


def test_any_change_to_inherited_state_makes_workers_stale(script):
    script.write_file("lazy.py", "")
    result = script("""
        import sys
        from nbcheckpoint.steps import worker, worker_pool
        worker_pool.are_workers_stale()
        worker_pool.record_source_signatures({"lazy.py": worker.read_stat_signature("lazy.py")})
        y = [worker_pool.are_workers_stale()]
        for change in ("os.remove('lazy.py')", "os.environ['K'] = '1'", "sys.path += ['a']", "os.chdir('..')"):
            exec(change)
            y += [worker_pool.are_workers_stale(), worker_pool.are_workers_stale()]
    """)
    assert result.y == [False, *[True, False] * 4]
