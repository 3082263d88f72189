"""Tensors that do not change are copied, sent and uploaded once, and one that does change is never stale."""

import ctypes
import gc
import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import xxhash
from checkpoint_servers import Cluster, checkpoint_memory, in_folder, on_loop
from servers import wait_for
from states import assert_same, everything

from flytekitplugins_elastic import checkpoint
from flytekitplugins_elastic.checkpoint.client import changes
from flytekitplugins_elastic.checkpoint.client.session import current_session
from flytekitplugins_elastic.checkpoint.format import cow
from flytekitplugins_elastic.checkpoint.format.layout import FrozenFile
from flytekitplugins_elastic.checkpoint.format.location import BlobLocation
from flytekitplugins_elastic.checkpoint.format.messages import CheckpointError
from flytekitplugins_elastic.checkpoint.server.blob import pieces
from flytekitplugins_elastic.frameworks.adapters import Adapters

BASE = 4 << 20


class Tuned(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base, self.head = torch.nn.Linear(1024, 1024).requires_grad_(False), torch.nn.Linear(1024, 32)
        self.optimizer = torch.optim.AdamW(self.head.parameters(), fused=True)
        self.state = {"model": self, "optimizer": self.optimizer}

    def step(self):
        self.head(self.base(torch.rand(2, 1024))).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


@pytest.fixture
def no_turns(monkeypatch):
    """No block has its turn to be compared, as in the next few saves of a large model."""
    monkeypatch.setattr(changes, "BYTES_PER_CHECK", 0)
    monkeypatch.setattr(changes, "BYTES_PER_SECOND", 0)


@pytest.fixture
def work(monkeypatch, no_turns):
    """What has been done to frozen files, other than pointing into them."""
    done, make, compare = [], FrozenFile.of, FrozenFile.equals
    monkeypatch.setattr(FrozenFile, "of", lambda tensors: done.append("copy") or make(tensors))
    monkeypatch.setattr(FrozenFile, "equals", lambda *given: done.append("compare") or compare(*given))
    return done


def train(session, model, steps):
    for step in steps:
        model.step()
        session.save(model.state, step)
        assert_same(session.load()["model"], model.state_dict())


def part_sizes(server):
    return on_loop(server, lambda node: [node.buffers.find(key).size for key in node.buffers.parts()])


def test_a_frozen_weight_is_copied_once_and_not_again_after_a_restart(work):
    with Cluster() as cluster:
        node, before = cluster.new_node(), checkpoint_memory()
        train(*cluster.start_round(node), first := Tuned(), range(4))
        (session,) = cluster.start_round(node)
        session.load((second := Tuned()).state)
        assert_same(second.state_dict(), first.state_dict())
        train(session, second, range(4, 8))
        assert work == ["copy"]
        assert max(part_sizes(node)) < BASE / 8
        assert checkpoint_memory() - before < 1.5 * BASE


def test_a_frozen_shard_is_not_copied_again_after_a_restart(work, request):
    from torch.distributed.fsdp import fully_shard

    def sharded():
        model = fully_shard(Tuned(), mesh=dist.init_device_mesh("cpu", (1,)))
        return model, {"model": model}

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    request.addfinalizer(dist.destroy_process_group)
    with Cluster() as cluster:
        (session,), (first, state) = cluster.start_round(node := cluster.new_node()), sharded()
        session.save(state, 0)
        for step in (1, 2):
            (session,), (model, state) = cluster.start_round(node), sharded()
            session.load(state)
            assert_same(*({key: each.to_local() for key, each in one.state_dict().items()} for one in (model, first)))
            session.save(state, step)
        assert work.count("copy") == 1
        assert max(part_sizes(node)) < BASE / 8
        model.base.weight.data.to_local()[7, 7] = 7
        session.save(state, 3)
        session.load({"model": first})
        assert first.base.weight.to_local()[7, 7] == 7


def test_a_plain_tensor_is_left_out_once_it_has_outlasted_a_step(standalone, work):
    state = {"table": torch.rand(1024, 1024).t(), "moving": torch.rand(1024, 1024)}
    for step in range(6):
        state["moving"] += 1
        checkpoint.save(state, step=step)
        assert checkpoint.load()["table"].equal(state["table"])
        assert checkpoint.load()["moving"].equal(state["moving"])
    assert work == ["copy"]
    assert BASE < current_session()._writer.frozen["state"].file.size < 1.1 * BASE


def through_an_old_pointer(weight):
    address, values = weight.data_ptr(), torch.rand_like(weight)
    return lambda: ctypes.memmove(address, values.data_ptr(), values.nbytes)


def through_an_old_array(weight):
    array = weight.numpy()
    return lambda: array.__setitem__((7, 7), 7)


def by_an_optimizer(weight):
    weight.grad = torch.ones_like(weight)
    return torch.optim.SGD([weight], fused=True).step


@pytest.mark.parametrize(
    "prepare",
    [
        lambda weight: lambda: weight.data[7, 7].add_(1),
        lambda weight: lambda: setattr(weight, "data", weight + 1),
        lambda weight: lambda: torch._foreach_lerp_([weight.data], [torch.ones_like(weight)], 0.01),
        lambda weight: lambda: weight.numpy().__setitem__((7, 7), 7),
        through_an_old_pointer,
        through_an_old_array,
        by_an_optimizer,
    ],
)
@pytest.mark.parametrize("is_resumed", [False, True])
def test_no_write_goes_unseen(standalone, no_turns, prepare, is_resumed):
    train(session := current_session(), model := Tuned(), range(1))
    if is_resumed:
        session.load((model := Tuned()).state)
    write, before = prepare(model.base.weight), model.base.weight.clone()
    if not is_resumed:
        train(session, model, range(1, 3))
    write()
    assert not model.base.weight.equal(before)
    train(session, model, range(3, 6))


def test_a_write_that_leaves_the_lowest_bytes_as_they_are_is_seen(standalone, no_turns):
    counts, ones = torch.zeros(1024, 1024), torch.ones(1024, 1024)
    address = counts.data_ptr()
    for step in range(3):
        checkpoint.save(counts, step=step)
    ctypes.memmove(address, ones.data_ptr(), ones.nbytes)
    checkpoint.save(counts, step=3)
    assert checkpoint.load().equal(ones)


class Patched:
    """Native code has a pointer to one element of its frozen weight, which is in no sample."""

    def __init__(self, has_adapters=False, is_transposed=False):
        model = Tuned()
        if is_transposed:
            model.base.weight.data = model.base.weight.data.t()
        self.weight = model.base.weight
        self.element = ctypes.c_float.from_address(self.weight[1023, 1000].data_ptr())
        self.state = Adapters(model) if has_adapters else model
        self.step = 0
        self.save()

    def save(self, **options):
        self.step += 1
        current_session().save(self.state, self.step, **options)

    def is_saved(self):
        state = checkpoint.load()
        return self.weight.equal(state.get("tensors", state).get("base.weight", torch.empty(0)))


@pytest.mark.parametrize("kind", [{}, {"has_adapters": True}, {"is_transposed": True}], ids=str)
def test_every_byte_has_its_turn_to_be_compared(standalone, monkeypatch, capfd, kind):
    monkeypatch.setattr(changes, "BLOCK", 3 * changes.BYTES_PER_CHECK)
    monkeypatch.setattr(changes, "BYTES_PER_SECOND", 0)
    job, saves = Patched(**kind), BASE // changes.BYTES_PER_CHECK + 4
    for _ in range(saves):
        job.save()
    assert "without torch's knowledge" not in capfd.readouterr().err
    job.element.value = 7
    for _ in range(saves):
        job.save()
    assert job.is_saved()
    assert capfd.readouterr().err.count("without torch's knowledge") == 1
    job.element.value = 8
    job.save()
    assert job.is_saved()


@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_runs_last_save_compares_everything(standalone, no_turns, has_adapters):
    (job := Patched(has_adapters)).element.value = 7
    job.save(is_last=True)
    assert job.is_saved()


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_stale_step_is_not_persisted(no_turns, tmp_path, standalone, monkeypatch, is_transposed):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    job = Patched(is_transposed=is_transposed)
    checkpoint.persist()
    job.element.value = 7
    job.save()
    for _ in range(2):
        with pytest.raises(CheckpointError, match="Step 2 may hold old values"):
            checkpoint.persist()
    job.save()
    assert checkpoint.load(source=checkpoint.persist())["base.weight"].equal(job.weight)


def test_a_weight_that_changes_after_its_save_does_not_keep_that_from_being_persisted(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        train(session := cluster.start_round(cluster.new_node())[0], model := Tuned(), range(2))
        saved = model.base.weight.clone()
        model.base.weight.add_(1)
        assert session.load(source=session.persist())["model"]["base.weight"].equal(saved)


@pytest.mark.parametrize(
    "grow",
    [
        lambda history: history.resize_(2048, 1024),
        lambda history: history.resize_as_(torch.empty(2048, 1024)),
        lambda history: torch.ones(2048, 1024, out=history.resize_(0)),
        lambda history: [history.untyped_storage().resize_(size) for size in (0, history.nbytes)],
    ],
)
def test_a_saved_tensor_can_be_resized(standalone, grow):
    history = torch.rand(1024, 1024)
    for step in range(3):
        checkpoint.save(history, step=step)
    grow(history)
    checkpoint.save(history.fill_(2), step=3)
    assert checkpoint.load().equal(history)


def test_a_weight_that_a_library_has_only_read_stays_frozen(standalone, work, tmp_path):
    train(session := current_session(), model := Tuned(), range(2))
    torch.save(model.state_dict(), tmp_path / "model.pt")
    train(session, model, range(2, 5))
    assert work == ["copy", "compare"]


def test_weights_in_a_mapped_file_are_frozen_too_unless_they_have_views(standalone, work, tmp_path):
    safetensors.torch.save_file(Tuned().state_dict(), tmp_path / "weights")
    model, viewed = Tuned(), Tuned()
    for each in (model, viewed):
        each.load_state_dict(safetensors.torch.load_file(tmp_path / "weights"), assign=True)
    view = viewed.base.weight.numpy()
    assert cow.mark(model.base.weight) is None
    train(current_session(), model, range(3))
    assert work == ["copy"]
    train(current_session(), viewed, range(3, 5))
    view[0, 0] = 7
    train(current_session(), viewed, range(5, 7))
    assert checkpoint.load()["model"]["base.weight"][0, 0] == 7


@pytest.mark.parametrize("store", ["folder", "minio"])
def test_it_is_uploaded_once_and_each_stored_step_is_whole_by_itself(request, store, tmp_path, monkeypatch):
    uploads, write = [], pieces.write_whole
    monkeypatch.setattr(pieces, "write_whole", lambda *given: uploads.append(len(given[2])) or write(*given))
    location = in_folder(tmp_path / "run")
    if store == "minio":
        minio = request.getfixturevalue("minio")
        location = BlobLocation(lambda _: minio.filesystem(), f"{minio.new_bucket()}/run")
    with Cluster(location) as cluster:
        (session,), model = cluster.start_round(cluster.new_node()), Tuned()
        for step in range(5):
            train(session, model, [step])
            uri = session.persist("last")
        assert sum(size >= BASE for size in uploads) == 1
        assert session.steps() == [2, 3, 4]
        (session,) = cluster.start_round(cluster.new_node())
        assert_same(session.load()["model"], model.state_dict())
        if store == "folder":
            shutil.move(uri, moved := tmp_path / "moved")
            shutil.rmtree(tmp_path / "run")
            assert json.loads((moved / "manifest.json").read_text())["format"] == 3
            assert_same(session.load(source=moved)["model"], model.state_dict())


def test_a_frozen_part_that_was_loaded_from_the_store_is_stored_as_it_was(tmp_path):
    with Cluster(in_folder(tmp_path)) as cluster:
        train(session := cluster.start_round(cluster.new_node())[0], model := Tuned(), range(1))
        session.persist()
        session.save({}, 1)
        session.persist()
        (session,) = cluster.start_round(node := cluster.new_node())
        session.load(model.state, step=0)
        wait_for(lambda: not on_loop(node, lambda node: len(node.frozen)), "the end of the visit")
        train(session, model, [2])
        (piece,) = Path(session.persist()).glob("frozen-*")
        assert piece.name.startswith(f"frozen-{xxhash.xxh3_128_hexdigest(piece.read_bytes())}.")


def test_a_frozen_file_that_was_uploaded_goes_without_the_garbage_collector(tmp_path, request):
    """An agent makes few objects, so it seldom collects the old ones."""

    def mapped_files():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return {line.split()[4] for line in lines if "memfd:flyte-elastic-frozen" in line}

    before = mapped_files()
    gc.disable()
    request.addfinalizer(gc.enable)
    with Cluster(in_folder(tmp_path)) as cluster:
        (session,) = cluster.start_round(cluster.new_node())
        session.save(Tuned(), 0)
        first = mapped_files() - before
        session.persist()
        for step in range(1, 4):
            session.save({}, step)
        assert first
        wait_for(lambda: not first & mapped_files(), "the end of the frozen file")


def test_the_stored_sample_of_format_3_opens(standalone):
    """Never write it again: it stands for what users have stored."""
    table = (torch.arange(70_000) % 251).to(torch.uint8).view(700, 100)
    state = checkpoint.load(source=Path(__file__).parents[1] / "data/checkpoint-format-3")
    assert_same(state, {"frozen": [table, table], **everything()})
    assert state["frozen"][0].is_set_to(state["frozen"][1])
