bindings:
  greetings:
    group: web
    consumer: {concurrency: 8}
