"""Services written in a line or two, and their declarations made through pika."""

import uuid

import yaml

from binder.config import load_text
from binder.topology import Exchange, Queue, plan


def service(bindings, name="service", **top):
    """`bindings` is the inside of the short form's `bindings` block, as YAML or as a dict."""
    bindings = yaml.safe_load(bindings) if isinstance(bindings, str) else bindings
    return load_text(yaml.safe_dump({"bindings": bindings, **top}), f"{name}.yaml", environ={})


def spring_service(bindings, rabbit=None, name="java"):
    stream = {"bindings": bindings} | ({"rabbit": {"bindings": rabbit}} if rabbit else {})
    return load_text(yaml.safe_dump({"spring": {"cloud": {"stream": stream}}}), f"{name}.yaml", environ={})


def declare(channel, settings):
    for each in plan(settings):
        arguments = dict(each.arguments)
        if isinstance(each, Exchange):
            channel.exchange_declare(each.name, each.type, False, each.durable, each.auto_delete, arguments=arguments)
        elif isinstance(each, Queue):
            name = each.name.replace("*", uuid.uuid4().hex) if each.exclusive else each.name
            channel.queue_declare(name, False, each.durable, each.exclusive, each.auto_delete, arguments)
        elif not each.queue.endswith("*"):
            channel.queue_bind(each.queue, each.exchange, each.routing_key, arguments)
