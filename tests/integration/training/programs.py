"""Small training programs. Each unit of work logs its index, and changes state of the user's."""

from textwrap import dedent
from typing import NamedTuple


class Program(NamedTuple):
    """The definitions, the creation of the trainer, the call that trains, and its observable result."""

    definitions: str
    creation: str
    call: str
    expression: str

    def list_cells(self, magic="", *, creates_in_cell=False):
        """Return the cells of the program, with the line `magic` above the one that trains."""
        definitions, creation = dedent(self.definitions), dedent(self.creation)
        if creates_in_cell:
            return [definitions, f"{magic}\n{creation}\n{self.call}", dedent(self.expression)]
        return [definitions + creation, f"{magic}\n{self.call}", dedent(self.expression)]


_TORCH_DEFINITIONS = """
    import os, random, torch
    events = []
    class NoisyData(torch.utils.data.Dataset):
        def __len__(self): return 12
        def __getitem__(self, index):
            return {"x": torch.tensor([index / 12, random.random()]), "labels": torch.rand(1)}
    def create_layers():
        return torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def list_files():
        return sorted(
            os.path.join(root, name) for root, _, names in os.walk(".") for name in names
            if not root.startswith("./.")
        )
"""

TRANSFORMERS = Program(
    _TORCH_DEFINITIONS
    + """
    import accelerate
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.batch_count = create_layers(), 0
        def forward(self, x, labels):
            if self.training:
                work(self.batch_count)
                self.batch_count += 1
            return {"loss": (self.layers(x) - labels).square().mean()}
    class Recorder(TrainerCallback):
        def on_train_begin(self, args, state, control, **_): self.steps = []; events.append("begin")
        def on_epoch_begin(self, args, state, control, **_): events.append(state.epoch)
        def on_step_end(self, args, state, control, **_): self.steps.append(state.global_step)
        def on_train_end(self, args, state, control, **_): events.append("end")
    options = dict(
        per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=3,
        logging_steps=2, eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True,
        learning_rate=0.1, warmup_steps=2, report_to="none", use_cpu=True,
    )
    """,
    """
    set_seed(0)
    model, recorder = Model(), Recorder()
    trainer = Trainer(
        model, TrainingArguments("out", **options), train_dataset=NoisyData(),
        eval_dataset=NoisyData(), callbacks=[recorder, EarlyStoppingCallback(5)],
    )
    """,
    "output = trainer.train()",
    """
    (
        [parameter.tolist() for parameter in model.parameters()], output.training_loss,
        output.global_step, events, recorder.steps, list_files(), trainer.model is model,
        [{k: v for k, v in log.items() if "time" not in k and "second" not in k} for log in trainer.state.log_history],
        [type(callback).__name__ for callback in trainer.callback_handler.callbacks],
        trainer.evaluate()["eval_loss"], torch.rand(1).item(), random.random(), trainer.accelerator.distributed_type,
        vars(trainer.accelerator.state) is vars(accelerate.state.AcceleratorState()),
    )
    """,
)

LIGHTNING = Program(
    _TORCH_DEFINITIONS
    + """
    import lightning
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers, self.losses = create_layers(), []
        def training_step(self, batch):
            work(len(self.losses))
            loss = (self.layers(batch["x"]) - batch["labels"]).square().mean()
            self.losses.append(loss.item())
            self.log("loss", loss, on_step=True, on_epoch=True)
            return loss
        def validation_step(self, batch):
            self.log("val_loss", (self.layers(batch["x"]) - batch["labels"]).square().mean())
        def on_train_start(self): events.append("start")
        def on_train_epoch_start(self): events.append(self.current_epoch)
        def on_train_epoch_end(self): events.append(self.trainer.callback_metrics["loss_epoch"].item())
        def on_fit_end(self): events.append("end")
        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.1)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]
    options = dict(max_epochs=3, accumulate_grad_batches=2, log_every_n_steps=1, accelerator="cpu")
    """,
    """
    lightning.seed_everything(0)
    model, stopping = Model(), lightning.pytorch.callbacks.EarlyStopping("val_loss", patience=5)
    generator = torch.Generator().manual_seed(1)
    loader = torch.utils.data.DataLoader(NoisyData(), 2, shuffle=True, generator=generator)
    trainer = lightning.Trainer(callbacks=[stopping], **options)
    """,
    "trainer.fit(model, loader, torch.utils.data.DataLoader(NoisyData(), 6))",
    """
    (
        [parameter.tolist() for parameter in model.parameters()], model.losses, events,
        list_files(), open(trainer.logger.log_dir + "/metrics.csv").read(), model.trainer is trainer,
        trainer.global_step, trainer.state.finished, stopping.best_score, stopping.wait_count,
        [type(callback).__name__ for callback in trainer.callbacks], torch.rand(1).item(),
        setattr(trainer, "logger", None), trainer.validate(model, loader, verbose=False), random.random(),
    )
    """,
)

KERAS = Program(
    """
    import keras, numpy as np
    events = []
    features = np.random.default_rng(0).normal(size=(12, 2)).astype("float32")
    class Recorder(keras.callbacks.Callback):
        def on_train_begin(self, logs): self.losses = []; events.append("begin")
        def on_epoch_begin(self, epoch, logs): events.append(epoch)
        def on_train_batch_end(self, batch, logs):
            work(len(self.losses))
            self.losses.append(float(logs["loss"]))
    options = dict(batch_size=2, epochs=3, validation_data=(features, features[:, :1]))
    """,
    """
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(4), keras.layers.Dropout(0.5), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.1), "mse", metrics=["mae"])
    recorder = Recorder()
    callbacks = [
        recorder, keras.callbacks.EarlyStopping(patience=5, restore_best_weights=True),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2),
    ]
    """,
    "history = model.fit(features, features[:, 1:], callbacks=callbacks, **options)",
    """
    (
        [weights.tolist() for weights in model.get_weights()], history.history, history.epoch,
        events, recorder.losses, len(callbacks), history is model.history, history.model is model,
        model.train_on_batch(features, features[:, 1:]), model.get_weights()[0].tolist(),
    )
    """,
)

OPTUNA = Program(
    """
    import optuna
    events = []
    def objective(trial):
        work(trial.number)
        x = trial.suggest_float("x", -5, 5)
        for step in range(2):
            trial.report(x * x, step)
            if trial.should_prune():
                raise optuna.TrialPruned
        return x * x
    def record_trial(study, trial): events.append(trial.value)
    options = dict(n_trials=18, callbacks=[record_trial])
    """,
    "study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=4))",
    "study.optimize(objective, **options)",
    """
    (
        [(trial.params, trial.state.name) for trial in study.trials], events, study.ask().suggest_float("x", -5, 5),
        optuna.load_study(study_name=study.study_name, storage=study._storage).best_value,
    )
    """,
)

SKLEARN = Program(
    """
    import numpy as np
    from sklearn.linear_model import SGDRegressor
    from sklearn.model_selection import KFold, RandomizedSearchCV, cross_val_predict, cross_val_score
    events = []
    features = np.random.default_rng(0).normal(size=(30, 2))
    class Model(SGDRegressor):
        def fit(self, X, y):
            work(len(events))
            events.append(self.alpha)
            return super().fit(X, y)
    options = {}
    """,
    """
    np.random.seed(0)
    grid = {"alpha": list(np.linspace(0.01, 1, 20))}
    search = RandomizedSearchCV(Model(), grid, n_iter=6, cv=KFold(3, shuffle=True), **options)
    """,
    "search.fit(features, features[:, 0]);",
    """
    (
        search.cv_results_["params"], search.cv_results_["mean_test_score"].tolist(), events,
        search.best_estimator_.coef_.tolist(), np.random.random(),
    )
    """,
)
