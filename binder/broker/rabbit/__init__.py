"""RabbitMQ, through kombu and py-amqp.

kombu opens each connection: TCP, TLS, login and tuning. The event loop then takes over its socket, because py-amqp's
own reads and writes block and go one frame at a time. py-amqp goes on encoding and decoding the control methods.
"""

from binder.broker.rabbit.dialing import connect_to_rabbit

__all__ = ["connect_to_rabbit"]
