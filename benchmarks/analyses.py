"""The cells of ordinary notebooks, for `autocache.py`. A blank line separates two cells."""

MODEL_COMPARISON = """
import warnings
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import make_classification
from sklearn.ensemble import GradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics import classification_report
from sklearn.model_selection import cross_val_score, train_test_split
warnings.filterwarnings("ignore")

values, target = make_classification(20_000, 12, n_informative=6, random_state=0)
customers = pd.DataFrame(values, columns=[f"f{index}" for index in range(12)])
customers["churned"] = target
customers["region"] = np.random.default_rng(0).choice(["north", "south", "west"], len(target))
customers.to_parquet("customers.parquet")

customers = pd.read_parquet("customers.parquet")
customers.head()

customers.describe()

customers.groupby("region").churned.mean()

figure, axes = plt.subplots(2, 2)
for axis, column in zip(axes.flat, customers):
    axis.hist(customers[column], bins=20)
plt.show()

features = pd.get_dummies(customers.drop(columns="churned"))
X_train, X_test, y_train, y_test = train_test_split(features, customers.churned, random_state=0)

forest = RandomForestClassifier(50, random_state=0).fit(X_train, y_train)

print(classification_report(y_test, forest.predict(X_test)))

scores = {}
for depth in (2, 3):
    model = GradientBoostingClassifier(n_estimators=20, max_depth=depth, random_state=0)
    scores[depth] = cross_val_score(model, X_train, y_train, cv=2).mean()
scores

pd.Series(forest.feature_importances_, features.columns).plot.barh();
""".strip().split("\n\n")

RECORD_MATCHING = """
import collections, difflib, json, random, re

generator = random.Random(0)
words = ["".join(generator.choices("abcdefghijklmnop", k=7)) for _ in range(300)]
records = [
    {"id": index, "name": " ".join(generator.sample(words, 3)).title(), "amount": index % 97}
    for index in range(20_000)
]

len(records), records[0]

def normalize_name(name):
    return re.sub(r"\\W+", " ", name).lower().strip()
def find_brand(record):
    first_word = normalize_name(record["name"]).split()[0]
    return difflib.get_close_matches(first_word, words[:40], n=1, cutoff=0.3)

matches = []
for record in records[:8000]:
    if brands := find_brand(record):
        matches.append({**record, "brand": brands[0]})

totals = collections.Counter()
for match in matches:
    totals[match["brand"]] += match["amount"]
totals.most_common(3)

pair_count = 0
for first in matches[:4000]:
    for second in matches[:4000]:
        if first["brand"] == second["brand"] and first["id"] < second["id"]:
            pair_count += 1
pair_count

with open("totals.json", "w") as file:
    json.dump(totals, file)
""".strip().split("\n\n")

LARGE_IMPORTS = """
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy import stats
from sklearn.datasets import load_digits
from torch import nn
torch.manual_seed(0)
torch.set_num_threads(1)
digits = load_digits()

images = torch.tensor(digits.data / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
network = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(network.parameters())

losses = []
for epoch in range(40):
    for batch in torch.randperm(len(images)).split(32):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
        loss.backward()
        optimizer.step()
    losses.append(loss.item())

plt.plot(losses);

stats.spearmanr(np.arange(len(losses)), losses)
""".strip().split("\n\n")
