import ast
import threading

from nbcheckpoint.serialization.syntax_trees import copy_syntax_tree


def test_copy_does_not_follow_attributes_of_shared_nodes(monkeypatch):
    other_name = ast.parse("other", mode="eval").body
    monkeypatch.setattr(other_name.ctx, "parent", threading.Lock(), raising=False)
    tree = ast.parse("total = price * count")
    duplicate = copy_syntax_tree(tree)
    assert ast.compare(duplicate, tree, compare_attributes=True)
    assert duplicate.body[0].value is not tree.body[0].value
