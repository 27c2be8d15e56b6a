"""A library's training loop that is killed or paused resumes, and ends as an unbroken run does."""

from functools import cache

import pytest
from preloaded_shell import PreloadedShell

from tests.integration.training.programs import KERAS, LIGHTNING, OPTUNA, SKLEARN, TRANSFORMERS

pytestmark = pytest.mark.h5py

PROGRAMS = {
    "transformers": TRANSFORMERS,
    "lightning": LIGHTNING,
    "keras": KERAS,
    "optuna": OPTUNA,
    "sklearn": SKLEARN,
}
EVERY_ITEM = "%%checkpoint c --every 1"


@pytest.fixture(scope="module")
def run_unbroken(shell, tmp_path_factory):
    """Return a function that runs a program without checkpoints."""

    @cache
    def run_program(program):
        result = shell.run_session(tmp_path_factory.mktemp("plain"), program.list_cells())
        assert result.errors == [], result.text
        return result

    return run_program


@pytest.fixture
def crash_and_rerun(shell, tmp_path, run_unbroken):
    """Return a function that kills a program at a label, runs it again, and checks its result."""

    def run_program(program, kill_label, magic=EVERY_ITEM, **options):
        cells = program.list_cells(magic, **options)
        first = shell.run_session(tmp_path, cells, kill_label)
        assert first.value is None, first.text
        second = shell.run_session(tmp_path, cells)
        assert second.errors == [], second.text
        assert second.value == run_unbroken(program).value, second.text
        return second

    return run_program


def add_options(program, definitions):
    return program._replace(definitions=f"{program.definitions}\n    {definitions}\n")


def assert_resumed_at(result, first_label):
    assert result.work[0] == str(first_label), result.text
    assert "c: resuming at" in result.text


@pytest.mark.parametrize("name", PROGRAMS)
def test_trainer_of_an_earlier_cell_resumes_within_an_epoch(crash_and_rerun, name):
    assert_resumed_at(crash_and_rerun(PROGRAMS[name], 10), 10)


@pytest.mark.parametrize("name", PROGRAMS)
def test_trainer_of_the_same_cell_resumes_at_the_start_of_an_epoch(crash_and_rerun, name):
    assert_resumed_at(crash_and_rerun(PROGRAMS[name], 6, creates_in_cell=True), 6)


@pytest.mark.parametrize("name", ["transformers", "lightning"])
def test_files_that_follow_the_snapshot_are_written_once(crash_and_rerun, name):
    every = {"transformers": 5, "lightning": 10}[name]
    assert_resumed_at(crash_and_rerun(PROGRAMS[name], 14, f"%%checkpoint c --every {every}"), 10)


@pytest.mark.parametrize("name", PROGRAMS)
def test_paused_training_resumes_in_the_same_process(shell, tmp_path, run_unbroken, name):
    program = PROGRAMS[name]
    setup, cell, expression = program.list_cells("%%checkpoint c --pause-after 4")
    result = shell.run_session(
        tmp_path, [setup, cell, cell, cell.replace("after 4", "after 99"), expression]
    )
    expected = run_unbroken(program)
    assert result.errors == ["CheckpointPaused"] * 2, result.text
    assert (result.work, result.value) == (expected.work, expected.value), result.text
    assert f"item 5 of {9 if name == 'transformers' else 18}" in result.text


def test_temporary_trainer_in_a_function_resumes(crash_and_rerun):
    program = TRANSFORMERS._replace(
        creation="""
            def train_model(model):
                arguments = TrainingArguments("out", **options)
                trainer_options = dict(train_dataset=NoisyData(), eval_dataset=NoisyData())
                return Trainer(model, arguments, **trainer_options).train().training_loss
            set_seed(0)
            model = Model()
        """,
        call="loss = train_model(model)",
        expression="loss, [parameter.tolist() for parameter in model.parameters()]",
    )
    assert_resumed_at(crash_and_rerun(program, 9), 8)


def test_loader_with_workers_resumes(crash_and_rerun):
    creation = LIGHTNING.creation.replace(
        "shuffle=True", "shuffle=True, num_workers=1, multiprocessing_context='fork'"
    )
    assert_resumed_at(crash_and_rerun(LIGHTNING._replace(creation=creation), 10), 10)


def test_loader_with_other_batches_starts_again_and_says_why(shell, tmp_path):
    program = LIGHTNING._replace(expression="len(model.losses)")
    program = program._replace(
        definitions=program.definitions.replace("random.random()", "os.getpid()")
    )
    cells = program.list_cells(EVERY_ITEM)
    shell.run_session(tmp_path, cells, 3)
    result = shell.run_session(tmp_path, cells)
    assert (result.work[0], result.value) == ("0", "18"), result.text
    assert "its data loader yields other batches now" in result.text


def test_keras_data_set_that_shuffles_itself_and_csv_log_resume(crash_and_rerun):
    program = KERAS._replace(
        creation=KERAS.creation
        + """
    class Batches(keras.utils.PyDataset):
        def __init__(self):
            super().__init__()
            self.order, self.generator = list(range(12)), np.random.default_rng(0)
        def __len__(self): return 6
        def __getitem__(self, index):
            rows = features[self.order[2 * index : 2 * index + 2]]
            return rows + self.generator.normal(), rows[:, :1]
        def on_epoch_end(self): self.generator.shuffle(self.order)
    data = Batches()
    callbacks.append(keras.callbacks.CSVLogger("log.csv"))
    """,
        call="history = model.fit(data, epochs=3, callbacks=callbacks)",
        expression="history.history, recorder.losses, data.order, open('log.csv').read()",
    )
    assert_resumed_at(crash_and_rerun(program, 14, "%%checkpoint c --every 10"), 10)


def test_cross_validation_with_random_splits_resumes(crash_and_rerun):
    program = SKLEARN._replace(
        creation="from sklearn.model_selection import ShuffleSplit\nnp.random.seed(0)",
        call="score = cross_val_score(Model(), features, features[:, 0], cv=ShuffleSplit(6)).mean()",
        expression="score, events, np.random.random()",
    )
    assert_resumed_at(crash_and_rerun(program, 3), 3)


def test_fits_of_worker_processes_are_kept(tmp_path, run_unbroken, request):
    # Each worker would import the libraries that the warning filters of the shared shell name.
    shell = PreloadedShell(["sklearn.model_selection"], keras_backend="torch")
    request.addfinalizer(shell.close)
    program = SKLEARN._replace(
        creation="""
            from sklearn.model_selection import GridSearchCV
            class Logged(SGDRegressor):
                def fit(self, X, y):
                    with open(log_path, "a") as file: print(self.alpha, file=file)
                    return super().fit(X, y)
            import os
            log_path = os.path.abspath("../fits.log")
            search = GridSearchCV(Logged(random_state=0), {"alpha": [1, 2, 3]}, cv=3, n_jobs=2, refit=False)
        """,
        expression="search.cv_results_['mean_test_score'].tolist()",
    )
    cells = program.list_cells("%%checkpoint c --pause-after 8")
    assert shell.run_session(tmp_path, cells[:2]).errors == ["CheckpointPaused"]
    fit_count = len((tmp_path / "fits.log").read_text().splitlines())
    result = shell.run_session(tmp_path, cells)
    sequential = program._replace(creation=program.creation.replace("n_jobs=2", "n_jobs=1"))
    assert result.value == run_unbroken(sequential).value, result.text
    assert len((tmp_path / "fits.log").read_text().splitlines()) == fit_count + 1, result.text


def test_temporary_search_resumes(crash_and_rerun):
    call = "search = RandomizedSearchCV(Model(), grid, cv=2).fit(features, features[:, 0])"
    assert_resumed_at(crash_and_rerun(SKLEARN._replace(call=call), 5), 5)


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        (
            add_options(TRANSFORMERS, "options['ignore_data_skip'] = True"),
            "`ignore_data_skip` is set",
        ),
        (add_options(KERAS, "options['steps_per_epoch'] = 6"), "`steps_per_epoch`"),
    ],
    ids=["transformers", "keras"],
)
def test_unsupported_configuration_starts_again_and_says_why(shell, tmp_path, program, reason):
    cells = program._replace(expression="None").list_cells(EVERY_ITEM, creates_in_cell=True)
    shell.run_session(tmp_path, cells, 4)
    result = shell.run_session(tmp_path, cells)
    assert (result.errors, result.work[0]) == ([], "0"), result.text
    assert reason in result.text


def test_keras_resumes_on_jax(tmp_path):
    shell = PreloadedShell(["keras"], keras_backend="jax")
    try:
        expected = shell.run_session(tmp_path / "plain", KERAS.list_cells())
        shell.run_session(tmp_path, KERAS.list_cells(EVERY_ITEM), 10)
        result = shell.run_session(tmp_path, KERAS.list_cells(EVERY_ITEM))
    finally:
        shell.close()
    assert expected.errors == result.errors == [], result.text
    assert_resumed_at(result, 10)
    assert result.value == expected.value


def test_study_with_threads_says_that_it_cannot_resume(shell, tmp_path):
    cells = add_options(OPTUNA, "options['n_jobs'] = 2").list_cells(EVERY_ITEM)
    result = shell.run_session(tmp_path, cells)
    assert (result.errors, len(result.work)) == ([], 18), result.text
    assert "Study.optimize cannot be saved: its trials run in threads" in result.text
