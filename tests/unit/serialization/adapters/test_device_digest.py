"""The digest on a tensor's device depends on every byte, and on no detail of the layout."""

import pytest
import torch

from nbcheckpoint.serialization.adapters import device_digest
from nbcheckpoint.serialization.adapters.device_digest import compute_device_digest

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    """A device, on which a few bytes already fill several blocks and chunks."""
    monkeypatch.setattr(device_digest, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(device_digest, "_CHUNK_BYTES", 40)
    device_digest._get_keys.cache_clear()
    yield request.param
    device_digest._get_keys.cache_clear()


@pytest.mark.parametrize("shape", [(), (3,), (16,), (1, 45), (9, 7), (2, 43)])
def test_each_byte_changes_the_digest(device, shape):
    tensor = torch.zeros(shape, dtype=torch.uint8, device=device)
    digests = {compute_device_digest(tensor)}
    for index in range(tensor.numel()):
        for value in (1, 128):
            changed = tensor.clone()
            changed.view(-1)[index] = value
            digests.add(compute_device_digest(changed))
    assert len(digests) == 1 + 2 * tensor.numel()


def test_two_sign_changes_do_not_cancel(device):
    tensor = torch.arange(1.0, 5.0, dtype=torch.float64, device=device)
    assert compute_device_digest(tensor) != compute_device_digest(-tensor)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.complex128]
)
@pytest.mark.parametrize(
    "view",
    [
        lambda base: base[1, 2:],
        lambda base: base[:, 2],
        lambda base: base[:1, 2],
        lambda base: base[2, 1],
        lambda base: base[:0],
        lambda base: base[1].expand(3, -1),
        lambda base: base.conj(),
    ],
)
def test_a_view_has_the_digest_of_its_copy_on_the_host(device, dtype, view):
    values = torch.arange(77, device=device).reshape(11, 7) % 5
    tensor = view(values * (1 + 2j) if dtype.is_complex else values.to(dtype))
    duplicate = torch.tensor(tensor.tolist(), dtype=tensor.dtype).reshape(tensor.shape)
    assert compute_device_digest(tensor) == compute_device_digest(duplicate)


def test_fortran_order_is_reported(device):
    matrix = torch.arange(77, device=device).reshape(11, 7)
    assert compute_device_digest(matrix.T) == (compute_device_digest(matrix)[0], True)


def test_a_full_device_gives_the_same_digest(device, monkeypatch):
    tensor = torch.arange(77, device=device)
    expected = compute_device_digest(tensor)
    compute_products = device_digest._compute_products

    def raise_once(_chunk):
        monkeypatch.setattr(device_digest, "_compute_products", compute_products)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(device_digest, "_compute_products", raise_once)
    assert compute_device_digest(tensor) == expected
