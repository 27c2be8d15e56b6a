"""A trainer, as an input or an output of a cell, is after a hit as it was after the run."""

import pytest

from tests.integration.training.programs import KERAS, LIGHTNING, TRANSFORMERS

pytestmark = pytest.mark.h5py

MAGIC = "%%checkpoint c"
KERAS_SUBCLASS = """
    import keras
    def compute_error(expected, actual): return (expected - actual) ** 2
    class Model(keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.dense, self.sizes = keras.layers.Dense(1), []
        def call(self, features): return self.dense(features)
    features = keras.ops.ones((2, 2))
"""


def assert_hit(shell, home, cells, intermediate_cell="pass"):
    first = shell.run_session(home, cells)
    shell.run_session(home, [intermediate_cell])
    second = shell.run_session(home, cells)
    assert first.errors == second.errors == [], second.text
    assert first.work
    assert second.work == [], second.text
    assert second.value == first.value


@pytest.mark.parametrize("creates_in_cell", [False, True], ids=["input", "output"])
@pytest.mark.parametrize(
    "program", [TRANSFORMERS, LIGHTNING, KERAS], ids=["transformers", "lightning", "keras"]
)
def test_hit_restores_the_trainer(shell, tmp_path, program, creates_in_cell):
    assert_hit(shell, tmp_path, program.list_cells(MAGIC, creates_in_cell=creates_in_cell))


def test_logs_of_other_lightning_runs_are_not_an_input(shell, tmp_path):
    (tmp_path / "project/lightning_logs/version_0").mkdir(parents=True)
    cells = LIGHTNING._replace(expression="model.losses, trainer.logger.version").list_cells(MAGIC)
    assert_hit(shell, tmp_path, cells, "import os; os.mkdir('lightning_logs/version_2')")


def test_keras_model_is_restored_with_the_code_and_attributes_of_the_user(shell, tmp_path):
    body = "model = Model(); model.compile('sgd', compute_error); model(features); model.sizes.append(2)"
    expression = "list(model.sizes), type(model) is Model, model.test_on_batch(features, features)"
    assert_hit(shell, tmp_path, [KERAS_SUBCLASS, f"{MAGIC}\nwork()\n{body}", expression])


def test_hit_advances_the_global_generator_of_keras(shell, tmp_path):
    draw = "keras.ops.convert_to_numpy(keras.random.normal((2,))).tolist()"
    setup = "import keras; keras.utils.set_random_seed(1)"
    assert_hit(shell, tmp_path, [setup, f"{MAGIC}\nwork()\nfirst = {draw}", f"first, {draw}"])
