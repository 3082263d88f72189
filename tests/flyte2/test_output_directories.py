"""A returned `Dir`, on nodes that share no folder."""

import programs

SOURCE = """
    import dataclasses, os
    from pathlib import Path
    import flyte, torch.distributed as dist
    from flyte.io import Dir
    from flytekitplugins_elastic.flyte2 import Elastic

    env = flyte.TaskEnvironment("train", plugin_config=Elastic(2, max_restarts=0))

    @dataclasses.dataclass
    class Saved:
        model: Dir

    def write(name):
        Path(name, "deep").mkdir(parents=True, exist_ok=True)
        Path(name, "deep", os.environ["RANK"]).write_text(name)
        return name

    @env.task
    async def upload() -> tuple[Dir, Saved, list[Dir]]:
        dist.init_process_group("gloo")
        dist.all_gather_object(each := [None, None], (await Dir.from_local(write("own"))).path)
        gathered = [Dir(path=path, name="own") for path in each]
        return await Dir.from_local(write("a")), Saved(Dir.from_local_sync(local_path=write("b"))), gathered

    @env.task
    def direct() -> Dir:
        return Dir.from_local_sync(write("c"))

    if __name__ == "__main__":
        print("direct:", sorted(os.listdir(f"{direct().path}/deep")))
        flyte.init(storage=flyte.storage.S3.auto())
        a, b, gathered = flyte.with_runcontext(raw_data_path=os.environ["BUCKET"]).run(upload).outputs()
        print("uris:", a.path, b.model.path, *(each.path for each in gathered))
"""


def test_it_gets_every_nodes_files_unless_each_uploads_its_own(tmp_path, minio):
    env = {"DO_NOT_TRACK": "1", "HOME": str(tmp_path), "TMPDIR": str(tmp_path), "FLYTE_ELASTIC_SEPARATE_FOLDERS": "1"}
    env |= minio.flyte_env | {"BUCKET": minio.new_bucket()}
    output = programs.run(programs.write(tmp_path / "wf.py", SOURCE, ""), env=env, cwd=tmp_path)
    assert "direct: ['0', '1']" in output
    uris, store = output.partition("uris: ")[2].splitlines()[0].split(), minio.filesystem()
    assert all(uri.startswith(env["BUCKET"]) for uri in uris)
    found = [{path.partition("/deep/")[2]: store.cat_file(path) for path in store.find(uri)} for uri in uris]
    assert found == [{"0": b"a", "1": b"a"}, {"0": b"b", "1": b"b"}, {"0": b"own"}, {"1": b"own"}]
