"""llama-server is the real one. For vLLM and SGLang, a local stand-in answers in the form that their source gives."""

import contextlib
import http.server
import json
import socket
import subprocess
import threading
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from test_gguf import DOWN, PREFIX, needs_llama_cpp, original, transformers  # noqa: F401

KEY = "k3y-of-this-test"


@contextlib.contextmanager
def llama_server(file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    options = ["--host", "127.0.0.1", "--port", port, "-t", "1", "-c", "512", "-np", "1", "--api-key", KEY]
    with subprocess.Popen([f"{PREFIX}/bin/llama-server", "-m", file, *options], stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                        f"http://127.0.0.1:{port}/health"
                    ).close()
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@needs_llama_cpp
@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0"])
def test_a_real_llama_server(command, original, monkeypatch, kind):  # noqa: F811
    folder, sound = original
    with llama_server(sound.save(Path(f"model-{kind}.gguf"), kind)) as address:
        refused = command(f"check {folder} --candidate {address}")
        assert refused.status == 2
        assert "PARITY_API_KEY" in refused.out
        monkeypatch.setenv("PARITY_API_KEY", KEY)
        outcome = command(f"check {folder} --candidate {address} --tokens 300")
    assert outcome.status == 0, outcome.out
    assert outcome.results[0]["logprobs"]["tokens"] >= 300
    assert outcome.results[0]["details"]["server"] == "llama-server"
    with llama_server(
        sound.changed(**{DOWN: 1.3 * sound.tensors[DOWN]}).save(Path(f"bad-{kind}.gguf"), kind)
    ) as address:
        outcome = command(f"check {folder} --candidate {address}/v1 --tokens 300")
    assert outcome.status == 1, outcome.out
    assert "other weights" in outcome.out


class StandIn(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.reply({"data": [{"id": name, "owned_by": self.server.state.kind} for name in self.server.state.names]})

    def do_POST(self):
        state, request = self.server.state, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        state.requests.append(request)
        ids = torch.tensor([request.get("prompt") or request["input_ids"]])
        count, given = request.get("max_tokens") or request["sampling_params"]["max_new_tokens"], ids.shape[1]
        ids = torch.cat([ids, torch.tensor([state.text[:count]])], 1)
        with torch.no_grad():
            values = state.model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        values[: given - 1] *= state.prompt_factor
        pairs = list(zip([None, *values.tolist()], ids[0].tolist(), strict=True))
        self.reply(
            state.change(
                {"vllm": self.of_vllm, "sglang": self.of_sglang}.get(state.kind, self.plain)(
                    pairs[:given], pairs[given:]
                )
            )
        )

    def plain(self, prompt, new):
        texts = [self.server.state.tokenizer.decode([token]) for _, token in new]
        return {
            "choices": [
                {"finish_reason": "length", "logprobs": {"tokens": texts, "token_logprobs": [v for v, _ in new]}}
            ]
        }

    def of_vllm(self, prompt, new):
        reply = self.plain(prompt, new)
        scored = [None if value is None else {token: {"logprob": value, "rank": 3}} for value, token in prompt]
        reply["choices"][0] |= {"token_ids": [token for _, token in new], "prompt_logprobs": scored}
        return reply

    def of_sglang(self, prompt, new):
        given, made = ([[*pair, None] for pair in pairs] for pairs in (prompt, new))
        return {
            "meta_info": {
                "input_token_logprobs": given,
                "output_token_logprobs": made,
                "finish_reason": {"type": "length"},
            }
        }

    def reply(self, body):
        status, body = body if isinstance(body, tuple) else (200, json.dumps(body))
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Location", f"{self.server.state.address}/elsewhere")
            self.end_headers()
            self.wfile.write(body.encode())


@pytest.fixture
def stand_in(command, original):  # noqa: F811
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        state = server.state = SimpleNamespace(
            kind="vllm", names=["m"], requests=[], prompt_factor=1, change=lambda r: r
        )
        state.model = transformers.AutoModelForCausalLM.from_pretrained(original[0])
        state.tokenizer = transformers.AutoTokenizer.from_pretrained(original[0])
        state.text = state.tokenizer.encode("A dog sat on the floor until the sun had crossed the wall. " * 9)
        state.address = f"http://127.0.0.1:{server.server_port}"
        state.check = lambda rest="": command(f"check {original[0]} --tokens 100 --candidate {state.address}{rest}")
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        yield state
        server.shutdown()


@pytest.mark.parametrize("kind", ["vllm", "sglang", "someone"])
def test_prompts_are_scored_where_the_server_can(stand_in, kind):
    stand_in.kind = kind
    outcome = stand_in.check()
    assert outcome.status == 0, outcome.out
    assert outcome.results[0]["logprobs"]["tokens"] == 128 + (23 + 95) * (kind != "someone")
    stand_in.prompt_factor = 1.1
    assert stand_in.check().status == (kind != "someone")


def test_every_given_prompt_is_used(stand_in):
    Path("prompts.jsonl").write_text('"one"\n{"messages": [{"role": "user", "content": "two"}]}\n"a third"\n"4"')
    assert stand_in.check(" --inputs prompts.jsonl").status == 0
    asked = [stand_in.tokenizer.decode(request["prompt"]) for request in stand_in.requests]
    assert asked == ["one", "<s>user: two</s>", "a third", "4"]


def test_one_of_several_models_is_chosen_by_name(stand_in):
    stand_in.names = ["base", "adapter"]
    assert "serves base, adapter. Choose one" in stand_in.check().out
    assert stand_in.check("#adapter").status == 0
    assert {request["model"] for request in stand_in.requests} == {"adapter"}


def cut(reply):
    choice = reply["choices"][0]
    del choice["token_ids"][9:], choice["logprobs"]["token_logprobs"][9:]
    return reply


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda reply: (429, "slow down"), "rate limit"),
        (lambda reply: (401, f"{KEY} is wrong"), "*** is wrong"),
        (lambda reply: (307, ""), "not followed"),
        (lambda reply: (200, json.dumps(reply)[:99]), "truncated"),
        (cut, "truncated"),
        (lambda reply: {"choices": [{"text": KEY, "logprobs": None}]}, "without the tokens' log-probabilities"),
        (lambda reply: time.sleep(3), "timed out after 2 s"),
    ],
)
def test_what_goes_wrong_is_a_clear_error_without_the_key(stand_in, monkeypatch, change, words):
    monkeypatch.setenv("PARITY_API_KEY", KEY)
    monkeypatch.setenv("http_proxy", f"{stand_in.address}/proxy")
    stand_in.change = change
    outcome = stand_in.check(" --timeout 2")
    assert (outcome.status, len(stand_in.requests)) == (2, 1)
    assert words in outcome.out
    assert KEY not in outcome.out + outcome.err + "".join(file.read_text() for file in Path().glob("parity-report/*.*"))


def test_a_password_in_the_address_is_refused_unseen(command, original, stand_in):  # noqa: F811
    outcome = command(f"check {original[0]} --candidate {stand_in.address.replace('//', f'//me:{KEY}@')}")
    assert (outcome.status, stand_in.requests) == (2, [])
    assert KEY not in outcome.out + outcome.err
