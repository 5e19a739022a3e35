import http.server
import json
import logging
import sys
import threading
import traceback

import pytest

import tevent
from tests.cli.running import error_of
from tests.rules.verdicts import record, recorded
from tests.runs import eventually, every_step
from tests.s3.server import environment_for
from tevent._logging import get_logger
from tevent.exceptions import SMDebugError, TeventWarning
from tevent.rules import Actions, ExplodingTensor, invoke_rule

BAD, GOOD = {"x": float("nan")}, {"x": 1.0}


@pytest.fixture
def trial(out_dir):
    return recorded(out_dir, [GOOD, BAD, BAD, BAD])


def run(trial, actions):
    invoke_rule(rule := ExplodingTensor(trial, action_str=actions), end_step=4)
    return rule


@pytest.fixture
def webhook(monkeypatch):
    """Answers with the status that a path begins with."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.path, json.loads(body)))
            self.send_response(int(self.path[1:4]), f"You asked for {self.path}")
            self.send_header("Location", "/200")
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("actions", ["", None, "log", '{"Name": "LOG"}'])
def test_firings_are_logged(trial, actions, monkeypatch):
    lines, handler = [], logging.Handler()
    handler.emit = lambda entry: lines.append(entry.getMessage())
    monkeypatch.setattr(get_logger(), "handlers", [handler])
    run(trial, actions)
    assert len(lines) == 3
    assert lines[0] == "ExplodingTensor fired at step 1 on worker_0: x holds 1 NaN in 1 elements"


def test_a_callable_gets_each_steps_first_firing(trial):
    run(trial, (called := []).append)
    assert called == trial.firings()


def test_a_webhook_gets_json_and_is_not_flooded(trial, webhook):
    run(trial, json.dumps([{"name": "Webhook", "url": f"{webhook.url}/200/SeCrEt"}]))
    ((path, body),) = webhook.posts
    assert path == "/200/SeCrEt"
    assert body.items() >= {**vars(trial.firings()[0]), "run": trial.path}.items()
    assert body["text"].startswith("ExplodingTensor fired at step 1")
    run(trial, {"name": "webhook", "endpoint": f"{webhook.url}/204", "min_interval": "0"})
    assert [body["step"] for _, body in webhook.posts[1:]] == [1, 2, 3]


@pytest.mark.parametrize("status", [302, 500])
def test_a_failing_action_is_reported_once_and_the_others_run(trial, webhook, status):
    called = []
    with pytest.warns(TeventWarning) as warned:
        rule = run(trial, [f"{webhook.url}/{status}/secret", lambda firing: 1 / 0, called.append])
    answer, division = (str(warning.message) for warning in warned)
    assert f"answered {status}" in answer and "secret" not in answer
    assert "ZeroDivisionError" in division
    assert (len(called), len(webhook.posts)) == (3, 1)
    assert len(rule.report["Details"]["failed_actions"]) == 2


@pytest.mark.parametrize(
    ("actions", "message"),
    [
        ("stop_training", "did you mean 'stoptraining'"),
        ('[{"name": "page"}]', "cannot be 'page'"),
        ({"endpoint": "x"}, "name cannot be None"),
        ({"name": "sms"}, "the endpoint of the action sms"),
        ({"name": "email", "endpiont": "a@example.com"}, "did you mean 'endpoint'"),
        ({"name": "webhook", "url": "example"}, "must be an http"),
        ("[3]", "not 3"),
    ],
    ids=str,
)
def test_a_bad_action_is_an_error_at_construction(actions, message):
    with pytest.raises(SMDebugError, match=message):
        ExplodingTensor(action_str=actions)


def all_that_is_said_by(call):
    """With the exceptions behind it, shown or not."""
    with pytest.raises((SMDebugError, ValueError)) as caught:
        call()
    error, said = caught.value, ""
    while error:
        said += f"{traceback.format_exception_only(error)} {error!r} {vars(error)}"
        error = error.__context__
    return said


@pytest.mark.slow
@pytest.mark.parametrize(
    "url",
    [
        "htps://127.0.0.1/T0KEN",
        "127.0.0.1/hooks/T0KEN",
        "127.0.0.1?key=T0KEN",
        "http:/127.0.0.1/T0KEN",
        "<http://127.0.0.1/T0KEN>",
        "http://127.0.0.1:T0KEN",
        "http://127.0.0.1:99999/T0KEN",
        "http://127.0.0.1\\T0KEN",
        "http://[T0KEN]/",
        "http://127.0.0.1\u2100T0KEN",
        "http://127.0.0.1/a T0KEN",
        "http://127.0.0.1/\xe9T0KEN",
        "http://me:T0KEN@127.0.0.1/",
        "me:T0KEN@127.0.0.1",
    ],
)
def test_a_malformed_url_is_refused_at_once_and_not_repeated(url, trial, out_dir):
    said = error_of("check", out_dir, "--action", url)
    said += error_of("check", out_dir, "--rule", f"ExplodingTensor:actions={url}")
    for action in url, {"name": "webhook", "url": url}, json.dumps([url]):
        said += all_that_is_said_by(lambda action=action: Actions(action))
    assert "t0ken" not in said.lower()


URL = "http://127.0.0.1/hooks/T0KEN"


@pytest.mark.parametrize(
    "rule",
    [
        URL,
        f"{URL}?a=b",
        f"Overfit:{URL}",
        f"Overfit,actions={URL}",
        f"Overfit:actions={URL},actions={URL}",
        f"Overfit:patience=1;actions={URL}",
        f"Overfit:tensor_regex=loss actions={URL}",
        f"Overfit:patience={URL}",
        f'Overfit:actions=["{URL}"',
        [{"name": "Overfit", "actions": URL}],
        {"name": f"{URL}.x"},
        {"name": "Overfit", URL: None},
        *(
            {"name": "Overfit", "actions": action}
            for action in (
                URL.encode(),
                {"name": URL},
                {"name": "webhook", URL: None},
                {"name": "webhook", "url": [URL]},
                {"name": "email", "endpoint": URL},
            )
        ),
    ],
    ids=str,
)
def test_a_url_in_the_wrong_place_is_not_repeated(rule, out_dir):
    assert "t0ken" not in all_that_is_said_by(lambda: tevent.Hook(out_dir, rules=[rule])).lower()


@pytest.mark.parametrize(
    "content", [f"- actions: {URL}", f"{URL}: 1", f"collections: [{URL}]", f"rules: [{URL}"]
)
def test_nor_is_one_in_a_bad_file(content, tmp_path):
    (path := tmp_path / "hook.yaml").write_text(content)
    assert "t0ken" not in all_that_is_said_by(lambda: tevent.Hook.from_config(path)).lower()


def test_a_webhook_that_fails_leaves_no_address_behind(trial, out_dir, webhook):
    with pytest.warns(TeventWarning, match="answered 404 Not Found") as warned:
        rule = run(trial, f"{webhook.url}/404/T0KEN")
    assert "T0KEN" not in f"{warned[0].message} {rule!r} {rule.report}"
    assert trial.firings()
    assert not [p for p in out_dir.rglob("*") if p.is_file() and b"T0KEN" in p.read_bytes()]


def test_bad_json_and_a_missing_boto3_are_named(monkeypatch):
    with pytest.raises(json.JSONDecodeError, match="actions of R are not valid JSON"):
        Actions("{'name': 'log'}", "R")
    monkeypatch.setitem(sys.modules, "boto3", None)
    with pytest.raises(ModuleNotFoundError, match="'sns' extra"):
        Actions({"name": "sms", "endpoint": "+15550100"}, "R")


def test_stoptraining_asks_the_job_once(out_dir):
    hook = record(every_step(out_dir, flush_seconds=0.02), [GOOD, BAD, BAD, BAD, GOOD])
    run(tevent.create_trial(out_dir), '{"name": "StopTraining", "training_job_prefix": "Job"}')
    eventually(lambda: hook.should_stop)
    assert len(list(out_dir.glob("meta/stops/*"))) == 1


def test_an_earlier_attempts_fault_does_not_stop_the_next(trial, out_dir):
    record(every_step(out_dir, resume=True), [GOOD, GOOD])
    assert run(tevent.create_trial(out_dir), "stoptraining").report["RuleTriggered"] == 3
    assert not list(out_dir.glob("meta/stops/*"))


@pytest.mark.slow
def test_email_and_sms_go_through_sns(trial, monkeypatch):
    boto3 = pytest.importorskip("boto3")
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.server import ThreadedMotoServer
    from moto.sns import sns_backends

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        settings = environment_for(server.get_host_and_port()[1])
        settings |= {
            "AWS_REGION": "eu-west-1",
            "AWS_ENDPOINT_URL_SNS": settings["AWS_ENDPOINT_URL"],
        }
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        endpoints = {"email": "Ada.Lovelace@example.com", "sms": "+15550100123"}
        actions = json.dumps([{"name": name, "endpoint": to} for name, to in endpoints.items()])
        run(trial, actions)
        Actions(actions, "Mine").invoke("by hand")

        listed = boto3.Session().client("sns", "eu-west-1").list_subscriptions()["Subscriptions"]
        assert [(s["Protocol"], s["Endpoint"]) for s in listed] == list(endpoints.items())
        (topic,) = sns_backends[DEFAULT_ACCOUNT_ID]["eu-west-1"].topics.values()
        assert topic.name == "SMDebugRules"
        email, sms, by_hand, _ = topic.sent_notifications
        assert "x holds 1 NaN" in email[1] and email[2] == "SMDebugRule:ExplodingTensor fired"
        assert endpoints["sms"] in sms[3]["phone_num"].values()
        assert by_hand[1] == "Mine fired: by hand"
    finally:
        server.stop()
