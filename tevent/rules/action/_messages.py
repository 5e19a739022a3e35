"""The actions that tell someone: a webhook, and email or SMS through Amazon SNS."""

from __future__ import annotations

import dataclasses
import json
import math
import os
import re
import time
from abc import abstractmethod
from typing import Any

from tevent._extras import require
from tevent.config import _validators
from tevent.config._validators import magnitude
from tevent.exceptions import SMDebugRuntimeError, SMDebugValueError
from tevent.rules.action._local import Action, headline
from tevent.trials import Trial
from tevent.trials._run import Firing
from tevent.trials.trial import run_of

_TIMEOUT_SECONDS = 5
_RETRY_SECONDS = 30
_TOPIC = "SMDebugRules"
_URL = re.compile(
    r"https?://(?P<place>(?:[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?)(?:[/?#][!-~]*)?",
    re.ASCII | re.IGNORECASE,
)


class _Message(Action):
    """Sends at most once in `min_interval` seconds."""

    def __init__(self, label: str, endpoint: object = None, min_interval: object = 600) -> None:
        super().__init__(label)
        self._endpoint = _validators.text(endpoint, f"the endpoint of the action {label}")
        self._interval = magnitude(min_interval, "min_interval")

    def reset(self) -> None:
        self._not_before = -math.inf

    def run(self, firing: Firing, trial: Trial | None, notable: bool) -> None:
        if time.monotonic() < self._not_before:
            return
        pause = min(self._interval, _RETRY_SECONDS)
        try:
            run = None if trial is None else run_of(trial).url
            self._send(firing, run, headline(firing) + (f" ({run})" if run else ""))
            pause = self._interval
        finally:
            self._not_before = time.monotonic() + pause

    @abstractmethod
    def _send(self, firing: Firing, run: str | None, text: str) -> None: ...


class Webhook(_Message):
    def __init__(self, label: str, endpoint: object = None, min_interval: object = 600) -> None:
        super().__init__(label, endpoint, min_interval)
        # The path is often a secret, and urllib's errors would quote it. So no URL reaches urllib
        # that it could refuse.
        match = _URL.fullmatch(self._endpoint)
        if re.match(r"\w+://[^/]*@", self._endpoint):
            raise SMDebugValueError("a webhook's endpoint cannot hold a user name or password")
        if not match or int(match["port"] or 0) > 0xFFFF:
            raise SMDebugValueError(
                "a webhook's endpoint must be an http:// or https:// URL with a host, a port that "
                "is a number if it has one, and only ASCII characters other than spaces"
            )
        self.label = f"webhook to {match['place']}"

    def _send(self, firing: Firing, run: str | None, text: str) -> None:
        import http.client
        import urllib.request

        document = {
            key: json.dumps(value)
            if isinstance(value, float) and not math.isfinite(value)
            else value
            for key, value in dataclasses.asdict(firing).items()
        }
        request = urllib.request.Request(
            self._endpoint,
            json.dumps({**document, "run": run, "text": text}).encode(),
            {"Content-Type": "application/json", "User-Agent": "tevent"},
        )
        # Without the default handlers, which would follow a redirect and leave the body behind.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.ProxyHandler())
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            if not 200 <= response.status < 300:
                # Not the server's own words, which may repeat the path.
                reason = http.client.responses.get(response.status, "")
                raise SMDebugRuntimeError(f"it answered {response.status} {reason}")


class SnsMessage(_Message):
    """Uses smdebug's topic and filter policies, so confirmed subscriptions go on working."""

    def __init__(self, label: str, endpoint: object = None, min_interval: object = 600) -> None:
        super().__init__(label, endpoint, min_interval)
        if "/" in self._endpoint:
            raise SMDebugValueError(f"the action {label} takes no URL; the action webhook does")
        require("boto3", "sns")
        self._protocol, self.label = label, f"{label} to {self._endpoint}"
        self._attribute = "phone_num" if label == "sms" else "email"

    def _send(self, firing: Firing, run: str | None, text: str) -> None:
        import boto3
        from botocore.config import Config

        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        patience = Config(
            connect_timeout=_TIMEOUT_SECONDS,
            read_timeout=_TIMEOUT_SECONDS,
            retries={"total_max_attempts": 2},
        )
        sns = session.client("sns", session.region_name or "us-east-1", config=patience)
        topic = sns.create_topic(Name=_TOPIC)["TopicArn"]
        subscription = self._subscription(sns, topic)
        sns.publish(
            TopicArn=topic,
            Subject=f"SMDebugRule:{firing.rule} fired"[:99],
            Message=text,
            MessageAttributes={
                self._attribute: {"DataType": "String", "StringValue": self._endpoint}
            },
        )
        if subscription.replace(" ", "").lower() == "pendingconfirmation":
            raise SMDebugRuntimeError(
                "SNS delivers nothing to that address until the subscription that it has been "
                "sent is confirmed"
            )

    def _subscription(self, sns: Any, topic: str) -> str:
        for page in sns.get_paginator("list_subscriptions_by_topic").paginate(TopicArn=topic):
            for known in page["Subscriptions"]:
                if (known["Protocol"], known["Endpoint"]) == (self._protocol, self._endpoint):
                    return str(known["SubscriptionArn"])
        made = sns.subscribe(
            TopicArn=topic,
            Protocol=self._protocol,
            Endpoint=self._endpoint,
            Attributes={"FilterPolicy": json.dumps({self._attribute: [self._endpoint]})},
        )
        return str(made["SubscriptionArn"])
