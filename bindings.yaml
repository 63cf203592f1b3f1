# The two services of examples/loadflow share this file.
rabbitmq:
  addresses: ${AMQP_URL:amqp://localhost}
default:
  consumer: {prefetch: 1}
bindings:
  loadflow.run:
    group: loadflowGroup
    consumer:
      max-attempts: 1
      auto-bind-dlq: true
      dead-letter-exchange: loadflow.run.dlx
      dead-letter-exchange-type: topic
      dead-letter-queue-name: loadflow.run.dlx.dlq
      quorum: {enabled: true, delivery-limit: 2}
  loadflow.result: {group: study}
  loadflow.run.dlx: {group: dlq}
  loadflow.cancel:
    consumer: {max-attempts: 1}  # No group, so every worker hears every cancel.
    producer: {on-unroutable: drop}
  loadflow.stopped: {group: study}
  loadflow.cancelfailed: {group: study}
