"""Sends a firing to someone: by a webhook, or by email or SMS through Amazon SNS."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

from tevent._extras import require
from tevent.exceptions import SMDebugRuntimeError, SMDebugValueError
from tevent.trials._run import Firing

Send = Callable[[Firing, str | None, str], None]
"""Takes a firing, its run's URL, and both in one line of text."""

_TIMEOUT_SECONDS = 5
# smdebug's topic and filter policies are kept, so that confirmed subscriptions go on working.
_TOPIC = "SMDebugRules"
_ATTRIBUTES = {"sms": "phone_num", "email": "email"}
_URL = re.compile(
    r"https?://(?P<place>(?:[\w.-]+|\[[0-9a-f:.]+\])(?::(?P<port>\d{1,5}))?)(?:[/?#][!-~]*)?",
    re.ASCII | re.IGNORECASE,
)


def sender(protocol: str, endpoint: str) -> tuple[str, Send]:
    """Checks the endpoint. Returns a label for it that holds no secret, and a way to send to it."""
    if protocol in _ATTRIBUTES:
        if "/" in endpoint:
            raise SMDebugValueError(f"the action {protocol} takes no URL; the action webhook does")
        require("boto3", "sns")
        return f"{protocol} to {endpoint}", functools.partial(_publish, protocol, endpoint)
    # A URL's path is often a secret, and urllib's errors would quote it. So urllib is given no
    # URL that it could refuse.
    if re.match(r"\w+://[^/]*@", endpoint):
        raise SMDebugValueError("a webhook's endpoint cannot hold a user name or password")
    if not (match := _URL.fullmatch(endpoint)) or int(match["port"] or 0) > 0xFFFF:
        raise SMDebugValueError(
            "a webhook's endpoint must be an http:// or https:// URL with a host, a port that "
            "is a number if it has one, and only ASCII characters other than spaces"
        )
    return f"webhook to {match['place']}", functools.partial(_post, endpoint)


def _post(endpoint: str, firing: Firing, run: str | None, text: str) -> None:
    import http.client
    import urllib.request

    document = {
        key: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in dataclasses.asdict(firing).items()
    }
    request = urllib.request.Request(
        endpoint,
        json.dumps({**document, "run": run, "text": text}).encode(),
        {"Content-Type": "application/json", "User-Agent": "tevent"},
    )
    # The default handlers are left out, since they would follow a redirect without the body.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
        if not 200 <= response.status < 300:
            # The server's own reason may repeat the path, so the standard one is given.
            reason = http.client.responses.get(response.status, "")
            raise SMDebugRuntimeError(f"it answered {response.status} {reason}")


def _publish(protocol: str, endpoint: str, firing: Firing, run: str | None, text: str) -> None:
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
    subscription = _subscription(sns, topic, protocol, endpoint)
    sns.publish(
        TopicArn=topic,
        Subject=f"SMDebugRule:{firing.rule} fired"[:99],
        Message=text,
        MessageAttributes={_ATTRIBUTES[protocol]: {"DataType": "String", "StringValue": endpoint}},
    )
    if subscription.replace(" ", "").lower() == "pendingconfirmation":
        raise SMDebugRuntimeError(
            "SNS delivers nothing to that address until the subscription that it has been "
            "sent is confirmed"
        )


def _subscription(sns: Any, topic: str, protocol: str, endpoint: str) -> str:
    """The endpoint's subscription to the topic, which is made if there is none."""
    for page in sns.get_paginator("list_subscriptions_by_topic").paginate(TopicArn=topic):
        for known in page["Subscriptions"]:
            if (known["Protocol"], known["Endpoint"]) == (protocol, endpoint):
                return str(known["SubscriptionArn"])
    made = sns.subscribe(
        TopicArn=topic,
        Protocol=protocol,
        Endpoint=endpoint,
        Attributes={"FilterPolicy": json.dumps({_ATTRIBUTES[protocol]: [endpoint]})},
    )
    return str(made["SubscriptionArn"])
