"Derived seeds."

import pytest
import torch

from wvit.seeding import derive_seed, fork_seeded_rng


def test_derived_seed_is_stable():
    assert derive_seed("Finetune", 0) == 39191945145402543


@pytest.mark.parametrize(("backend", "device_count"), [(torch.cuda, 2), (torch.mps, 1)])
def test_fork_seeded_rng_restores_every_device(monkeypatch, backend, device_count):
    generators = [torch.Generator().manual_seed(index) for index in range(device_count)]  # one per device
    monkeypatch.setattr(backend, "is_available", lambda: True)
    monkeypatch.setattr(backend, "device_count", lambda: device_count)
    monkeypatch.setattr(backend, "get_rng_state", lambda index: generators[index].get_state())
    monkeypatch.setattr(backend, "set_rng_state", lambda state, index: generators[index].set_state(state))
    with fork_seeded_rng("test"):
        for generator in generators:
            generator.manual_seed(torch.initial_seed())
    assert [generator.initial_seed() for generator in generators] == list(range(device_count))
