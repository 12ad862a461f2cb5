"""`parity.hf.pretrained` and the real huggingface_hub, against a small hub of our own on loopback."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

transformers = pytest.importorskip("transformers")
# The hub's address is read when huggingface_hub is imported, so the client is a process of its own.
CLIENT = """
import json, sys, parity
from parity.search.item import Item, Settings
from parity.trace.scope import item_scope
from parity.hf import pretrained
from parity.hf.checkpoint import Checkpoint
for line in sys.stdin:
    arguments, options = json.loads(line)
    try:
        if "part" in options:
            with item_scope():
                checkpoint = Checkpoint(*arguments)
                checkpoint.config()  # The command reads this first, which leaves it in the cache.
                answer = "loaded", getattr(getattr(checkpoint, options["part"])(), options["setting"], None)
        elif "checked" in options:
            def load():
                return pretrained(*arguments, use_cache=False)
            case = parity.Case("c", load, load, parity.token_ids("1 4", 9), checks=["forward"])
            suite = parity.Suite([case], max_examples=2)
            result = suite.run(Item("id", "suite", case, parity.Local(), None), Settings(timeout=60))
            answer = result.status, list(result.not_checked)
        else:
            loaded = pretrained(*arguments, **options)
            answer = "loaded", getattr(loaded, "config", loaded).vocab_size
    except Exception as error:
        answer = type(error).__name__, str(error)
    print(json.dumps(answer), flush=True)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server, parts = self.server, self.path.partition("?")[0].strip("/").split("/")
        server.requests.append(self.path)
        is_api = parts[0] == "api"
        _, repo, verb, revision, file = [*parts[2 * is_api :], "", "", ""][:5]
        commits = {hashlib.sha1(name.encode()).hexdigest(): name for name in server.revisions}
        revision = commits.get(revision) or (server.heads.get(repo, "main") if revision in ("", "main") else revision)
        folder, commit = server.repos.get(repo, server.revisions[revision]), hashlib.sha1(revision.encode()).hexdigest()
        status, headers, body = 200, {"X-Repo-Commit": commit}, b"{}"
        if server.is_down:
            status = 502
        elif repo == "gated" or (repo == "gated-weights" and file != "config.json" and verb != "revision"):
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif repo in ("forbidden", "absent"):
            status, headers = (403, {}) if repo == "forbidden" else (404, {"X-Error-Code": "RepoNotFound"})
        elif is_api and verb == "tree":
            body = json.dumps([self.entry(path) for path in folder.iterdir()]).encode()
        elif is_api:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            body = json.dumps({"id": f"org/{repo}", "sha": commit, "siblings": files}).encode()
        elif (folder / file).is_file():
            body = (folder / file).read_bytes()
            headers["ETag"] = self.entry(folder / file)["oid"]
        else:
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_GET = do_HEAD

    def entry(self, path):
        data = path.read_bytes()
        return {"type": "file", "path": path.name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.requests, server.revisions, server.home = [], {}, tmp_path_factory.mktemp("home")
    for revision, vocab, shard in (("main", 50, "1GB"), ("sharded", 60, "4KB")):
        config = transformers.GPT2Config(vocab_size=vocab, n_embd=8, n_layer=1, n_head=1, n_positions=8)
        server.revisions[revision] = tmp_path_factory.mktemp(revision)
        transformers.GPT2LMHeadModel(config).save_pretrained(server.revisions[revision], max_shard_size=shard)
    server.repos, server.heads, server.is_down = {}, {}, False
    threading.Thread(target=server.serve_forever, daemon=True).start()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": str(server.home),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "no_proxy": "127.0.0.1",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with server, subprocess.Popen([sys.executable, "-c", CLIENT], env=environment, **pipes) as client:

        def load(*arguments, **options):
            server.requests.clear()
            print(json.dumps([arguments, options]), file=client.stdin, flush=True)
            return tuple(json.loads(client.stdout.readline()))

        server.load = load
        yield server
        client.kill()
        server.shutdown()


@pytest.mark.parametrize("name", ["org/gated", "org/gated-weights", "org/forbidden"])
def test_a_refusal_is_an_error_that_says_to_log_in(hub, name):
    kind, message = hub.load(name)
    assert (kind, "log in with `hf auth login`" in message) == ("InvalidArgument", True), message


def test_a_wrong_name_is_no_skip(hub):
    kind, message = hub.load("org/absent")
    assert (kind, "not a valid model identifier" in message) == ("OSError", True), message


def test_another_revision_is_fetched_though_main_is_cached_and_then_only_the_commit_is_asked_for(hub):
    assert hub.load("org/model") == ("loaded", 50)
    assert hub.load("org/model", revision="sharded") == ("loaded", 60)
    assert sum("-of-" in path for path in hub.requests) > 1
    for revision, vocab in (("main", 50), ("sharded", 60)):
        assert (hub.load("org/model", revision=revision), len(hub.requests)) == (("loaded", vocab), 1)


def test_a_push_to_the_hub_is_followed(hub):
    assert hub.load("org/moving") == ("loaded", 50)
    hub.heads["moving"] = "sharded"
    assert hub.load("org/moving") == ("loaded", 60)


def test_an_item_asks_the_hub_once_and_passes_only_in_part_if_that_does_not_answer(hub, monkeypatch):
    assert hub.load("org/asked") == ("loaded", 50)
    assert (hub.load("org/asked", checked=True), len(hub.requests)) == (("passed", []), 1)
    monkeypatch.setattr(hub, "is_down", True)
    assert hub.load("org/asked", checked=True) == ("passed", ["the current commit of org/asked"])


def test_what_the_cache_lacks_is_fetched(hub):
    assert hub.load("org/partial", "AutoConfig", revision="sharded") == ("loaded", 60)
    assert hub.load("org/partial", revision="sharded") == ("loaded", 60)
    shard = next(hub.home.glob("hub/models--org--partial/snapshots/*/model-00002-*"))
    shard.unlink()
    assert (hub.load("org/partial", revision="sharded"), shard.exists()) == (("loaded", 60), True)


def test_a_tokenizer_has_its_own_settings_on_the_first_run_and_later_runs_use_the_cache(hub, tmp_path):
    hub.repos["cased"] = tmp_path
    transformers.BertConfig().save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "Word"]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=7)
    tokenizer.save_pretrained(tmp_path)
    asked = {"part": "tokenizer", "setting": "model_max_length"}
    assert hub.load("org/cased", **asked) == ("loaded", 7)
    assert (hub.load("org/cased", **asked), len(hub.requests)) == (("loaded", 7), 1)


def test_a_processor_has_its_own_settings_on_the_first_run_and_later_runs_use_the_cache(hub, tmp_path):
    hub.repos["images"] = tmp_path
    transformers.ViTConfig().save_pretrained(tmp_path)
    # As in many checkpoints, the settings are spread over two files.
    kind = {"image_processor_type": "ViTImageProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(kind))
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": kind | {"rescale_factor": 0.5}}))
    asked = {"part": "processor", "setting": "rescale_factor"}
    for _ in range(2):
        assert hub.load("org/images", part="tokenizer", setting="model_max_length") == ("loaded", None)
        requests = list(hub.requests)
        assert hub.load("org/images", **asked) == ("loaded", 0.5)
    assert requests + hub.requests == ["/org/images/resolve/main/config.json"] * 2
