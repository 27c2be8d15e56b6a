"""Code that a subshell or a comm message runs while a checkpointed cell is running."""

import pytest

CELL = """%%checkpoint {}
import pathlib, time
work("cell"); print("own output")
while not pathlib.Path("/", *signal_parts).exists(): time.sleep(0.01)
y = scale * 2
"""


def run_with_subshell(kernels, name, code):
    """Run a cell in the first kernel while a subshell runs `code`, and prepare the second."""
    directory = kernels.create_directory()
    signal_path = directory / "signal"
    for kernel in (kernels.second, kernels.first):
        kernels.reset(kernel, directory)
        kernel.run(f"threshold, scale, signal_parts = 0.5, 1, {signal_path.parts!r}")
    client = kernels.first._client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell_id = client.get_control_msg(timeout=30)["content"]["subshell_id"]
    cell = CELL.format(f"{name} --ignore '{signal_path}'")
    request_id = client.execute(cell)
    while "own output" not in client.get_iopub_msg(timeout=30)["content"].get("text", ""):
        pass
    for message_type, content in (
        ("comm_msg", {"comm_id": "missing", "data": {}}),
        ("execute_request", {"code": code, "silent": False, "stop_on_error": False}),
    ):
        message = client.session.msg(message_type, content)
        message["header"]["subshell_id"] = subshell_id
        client.shell_channel.send(message)
    kernels.first._wait_for_reply(message["header"]["msg_id"])
    signal_path.touch()
    assert kernels.first._wait_for_reply(request_id)["status"] == "ok"
    client.control_channel.send(
        client.session.msg("delete_subshell_request", {"subshell_id": subshell_id})
    )
    client.get_control_msg(timeout=30)
    return kernels.second.run(cell)


def test_assignments_errors_and_output_of_a_subshell_are_not_saved(kernels):
    code = "def change():\n    global extra\n    extra = 1\nchange()\nthreshold = 0.9\nprint('foreign')\n1 / 0"
    result = run_with_subshell(kernels, "unrelated_subshell", code)
    assert (result.work, "own output" in result.text) == ([], True), result.text
    assert "foreign" not in result.text
    assert "No such comm" not in result.text
    assert kernels.second.evaluate("(threshold, y, 'extra' in globals())") == (0.5, 2, False)


@pytest.mark.parametrize("code", ["scale = 5", "exec('scale = 5')"])
def test_cell_whose_input_a_subshell_assigns_does_not_hit(kernels, code):
    result = run_with_subshell(kernels, f"conflicting_subshell_{len(code)}", code)
    assert (result.work, kernels.second.evaluate("(scale, y)")) == (["cell"], (1, 2))
