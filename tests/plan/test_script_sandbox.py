"""A forecast changes none of the reader's files, and tells nobody of the run."""

import http.server
import textwrap
import threading
from pathlib import Path

import pytest

from perfrecipes import plan
from support.scripts import HEAD, LOOP, loop

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]

CHANGES = """
import glob, logging, pathlib, shutil, sqlite3, subprocess, tempfile
import numpy, safetensors.torch
layer = nn.Linear(4, 4).cuda()
torch.save({"model": layer.state_dict(), "step": 7}, "last.pt")
saved = torch.load("last.pt", map_location="cuda")
layer.load_state_dict(saved["model"])
assert saved["step"] == 7 and saved["model"]["bias"].is_cuda
safetensors.torch.save_file(layer.state_dict(), "weights.safetensors")
safetensors.torch.save_file({"ids": torch.arange(3)}, "weights.safetensors")
assert safetensors.torch.load_file("weights.safetensors")["ids"].tolist() == [0, 1, 2]
numpy.save("array.npy", numpy.ones(2))
assert numpy.load("array.npy").sum() == 2
with open("log.txt", "a") as log:
    log.write(" and more")
assert pathlib.Path("link").read_text() == "mine and more"
open("link", "w").close()
logging.FileHandler("log.txt", "w").close()
sqlite3.connect("runs.db").execute("create table runs (loss)").connection.commit()
shutil.copy("last.pt", "out/copy.pt")
assert sorted(os.listdir("out")) == ["copy.pt", "old"]
os.rename("out/old", "out/older")
assert glob.glob("out/old*") == ["out/older"] and open("out/older/a").read() == "mine"
open("out/older/a", "a").write(" and more")
assert open("out/older/a").read() == "mine and more"
shutil.rmtree("out")
assert not os.path.exists("out/older/a")
os.makedirs("out/new")
assert os.listdir("out") == ["new"]
with tempfile.NamedTemporaryFile(dir=".", delete=False) as draft:
    draft.write(b"new")
os.replace(draft.name, "array.npy")
os.chmod("kept.txt", 0)
os.utime("kept.txt", (0, 0))
os.truncate("kept.txt", 1)
pathlib.Path("kept.txt").unlink()
os.system("mkdir -p runs/1")
os.chdir("runs/1")
open("config", "w").close()
assert os.listdir() == ["config"] and "import" in open("../../train.py").read()
os.chdir("../..")
import pandas
pandas.DataFrame({"a": [1]}).to_parquet("rows.parquet")
assert len(pandas.read_parquet("rows.parquet")) == 1
os.system("rm -r out")
subprocess.run(["rm", "log.txt"], check=True)
for unpatched in sys.modules["_io"].FileIO, sys.modules["_io"].open:
    try:
        unpatched("log.txt", "w")
    except PermissionError:
        pass
"""


def state():
    files = [each for each in Path().rglob("*") if each.name != "train.py"]
    return {
        each: (each.is_file() and each.read_bytes(), each.lstat().st_mode, each.lstat().st_mtime_ns)
        for each in files
    }


@pytest.mark.parametrize("landlock", [True, False])
def test_the_script_sees_its_changes_to_files_and_the_reader_sees_none(landlock):
    Path("out/old").mkdir(parents=True)
    for name in ["last.pt", "weights.safetensors", "array.npy", "log.txt", "kept.txt", "out/old/a"]:
        Path(name).write_text("mine")
    Path("link").symlink_to("log.txt")
    before = state()
    found = loop(before=CHANGES, landlock=landlock)
    assert state() == before
    assert "The script's command rm was not run." in found.notes


def test_a_tokenizer_opens_from_a_cache_that_only_the_script_sees():
    pytest.importorskip("transformers")
    downloaded = """
        import pathlib, tokenizers, transformers
        cache, commit = pathlib.Path("new_cache/models--mine--tiny"), "a" * 40
        for folder in "refs", f"snapshots/{commit}":
            (cache / folder).mkdir(parents=True)
        (cache / "refs/main").write_text(commit)
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "hello": 1}, "?"))
        (cache / f"snapshots/{commit}/tokenizer.json").write_text(words.to_str())
        tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
            "mine/tiny", cache_dir="new_cache", local_files_only=True
        )
        assert tokenizer("hello").input_ids == [1]
    """
    Path("train.py").write_text(HEAD + textwrap.dedent(downloaded) + LOOP.format(""))
    assert plan.forecast_script("train.py").fits  # a forked process has imported the hub already
    assert not Path("new_cache").exists()


def test_no_tracker_is_imported_and_nothing_is_posted():
    requests = []

    class Server(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.send_response(200)
            self.end_headers()

        do_POST = do_GET

    Path("wandb.py").write_text("raise SystemExit('the tracker itself')")
    with http.server.HTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        found = loop(
            "wandb.log({'loss': loss.item()}); writer.add_scalar('loss', loss, step)",
            before=f"""
            import contextlib, mlflow, urllib.request, wandb
            from torch.utils.tensorboard import SummaryWriter
            writer, run = SummaryWriter(), wandb.init(mode="online", config={{"lr": 3}})
            assert wandb.config.lr == run.config["lr"] == 3
            with mlflow.start_run():
                mlflow.log_params({{}})
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
            opener.open("http://127.0.0.1:{server.server_port}")
            with contextlib.suppress(OSError):
                opener.open("http://127.0.0.1:{server.server_port}", b"a run began")
            """,
        )
        server.shutdown()
    assert found.fits and requests == ["GET"]
