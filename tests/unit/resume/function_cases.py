"""Cells that call functions, each as its setup, its body and an expression for its final state.

Work is logged with `print`, so a test can verify that none is repeated or skipped.
"""

from typing import NamedTuple


class FunctionCase(NamedTuple):
    setup: str
    body: str
    check: str = "result"


ADD_UP = """
def add_up(n):
    total = 0
    for i in range(n):
        print("add", n, i); total += i
    return total
def say(value):
    return print("say", value) or value
"""

FUNCTION_CASES = {
    "nested_calls": FunctionCase(
        ADD_UP + "def outer():\n    sums = []\n    while len(sums) < 2: sums.append(add_up(2))\n"
        "    return sums",
        "result = outer()",
    ),
    "operands_and_arguments": FunctionCase(
        ADD_UP,
        """
        numbers = iter([2, 7])
        result = [print("left"), *map(str, [1]), add_up(next(numbers)), next(numbers)]
        """,
    ),
    "keywords_and_unpacking": FunctionCase(
        """
        def collect(first, /, *rest, scale=2, **options):
            for value in rest:
                print(value); options["total"] = options.get("total", first) + scale * value
            return options
        """,
        "result = {print('key'): 0, 1: collect(1, *(x for x in (2, 3)), **{'name': print('n')})}",
    ),
    "conditions": FunctionCase(
        ADD_UP,
        """
        if print("test") or add_up(2):
            result = f"{print('text')} {add_up(1) if not print('if') else 9:>3}"
        """,
    ),
    "augmented_assignments": FunctionCase(
        """
        def bump():
            global total
            for i in range(2): print(i); total += 10; rows[0][1:] = [i]
            return 1
        def make_tail():
            for i in range(2): print(i); rows[0].append(i)
            return [7]
        """,
        """
        total, rows = 0, [[5, 6]]
        total += bump()
        rows[print("index") or 0][1:] += make_tail()
        """,
        "total, rows",
    ),
    "rebound_argument": FunctionCase(
        """
        def consume(items):
            global queue
            queue = None
            while items: print(items.pop())
            return items
        """,
        "original = queue = [1, 2]\nresult = consume(queue)",
        "result is original, original, queue",
    ),
    "aliases_with_inputs": FunctionCase(
        """
        state = {"rows": []}
        def fill(target):
            rows = target["rows"]
            for i in range(2): print(i); rows.append(i)
            return rows
        """,
        "result = fill(state)",
        "result is state['rows'], state",
    ),
    "closures": FunctionCase(
        """
        def make_counter(step):
            count = 0
            def advance():
                nonlocal count
                for _ in range(2): print(count); count += step
            advance()
            step += 1
            advance()
            return count, advance
        """,
        "result, advance = make_counter(1)",
        "result, advance.__closure__[0].cell_contents",
    ),
    "recursion": FunctionCase(
        """
        def count_paths(depth):
            total = 1 if not depth else count_paths(depth - 1) + count_paths(depth - 1)
            print(depth, total)
            return total
        """,
        "result = count_paths(3)",
    ),
    "methods_and_super": FunctionCase(
        """
        import functools
        class Base:
            def __call__(self, n):
                for i in range(n): print(i); self.seen.append(i)
        class Child(Base):
            def __init__(self): self.__name, self.seen = "child", []
            def __call__(self, n):
                get_seen = lambda: self.seen
                super().__call__(n)
                return self.__name, get_seen()
        child = Child()
        """,
        "result = functools.partial(child, 2)()",
        "result, result[1] is child.seen",
    ),
    "decorators": FunctionCase(
        """
        import contextlib, decimal, functools
        def announce(function):
            @functools.wraps(function)
            def wrapper(*args, **kwargs):
                print("before")
                return "wrapped", function(*args, **kwargs)
            return wrapper
        class quiet(contextlib.ContextDecorator):
            def __enter__(self): pass
            def __exit__(self, *_): pass
        @announce
        @quiet()
        def divide(n):
            thirds = []
            with decimal.localcontext(prec=3):
                for i in range(n): print(i); thirds.append(decimal.Decimal(i) / 3)
            return thirds
        """,
        "result = divide(n=2)",
    ),
    "setting_after_with": FunctionCase(
        """
        import numpy as np
        def show(n):
            with np.printoptions(precision=2):
                for i in range(n): print(np.ones(1) / 3)
            for i in range(n): print(np.ones(1) / 3)
        """,
        "show(2)",
        "np.get_printoptions()['precision']",
    ),
    "try_finally": FunctionCase(
        """
        def inner(log):
            try:
                for i in range(3):
                    print(i)
                    if i == 1: raise KeyError(i)
            finally:
                log.append("inner")
        def outer():
            log = []
            try: inner(log)
            except KeyError as error: log.append(error.args)
            finally: log.append("outer")
            return log
        """,
        "result = outer()",
    ),
    "comprehensions": FunctionCase(
        ADD_UP + "def sweep(n):\n    return {print(n) or n: add_up(n) for n in (n, 1) if n}",
        "n = 5\nresult = [(sweep(n), n) for n in [2] if not print('filter')]",
        "result, n",
    ),
    "generator_loop": FunctionCase(
        """
        import random
        def draw(rng):
            for _ in range(3): yield rng.random()
        def total(seed):
            rng, values = random.Random(seed), []
            for value in draw(rng): print(value); values.append(value)
            return values, rng.random()
        """,
        "result = total(1)",
    ),
    "files": FunctionCase(
        """
        def write_rows(file):
            for i in range(2): print(i); file.write(f"{i}\\n")
        def export(path):
            with open(path, "w") as file:
                file.write("header\\n")
                write_rows(file)
        """,
        "export('rows.txt')",
        "__import__('pathlib').Path('rows.txt').read_text()",
    ),
    "lookup_of_a_comprehension_target_by_name": FunctionCase(
        ADD_UP + "def sweep(n):\n    shadowing = [add_up(n) + eval('n') for n in (1, 2)]\n"
        "    return shadowing, n, [add_up(k) + eval('k') for k in (2,)]",
        "n = 9\nresult = [(sweep(7), eval('n')) for n in (1,)]",
        "result, n",
    ),
    "defined_in_the_cell": FunctionCase("", ADD_UP + "result = add_up(2)"),
    "locals": FunctionCase(
        "def report(n):\n    for i in range(n): print(i)\n    return locals()",
        "result = report(2)",
    ),
}
