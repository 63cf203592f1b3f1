bindings:
  orders:
    group: billing
    consumer:
      max-retries: 3            # Three deliveries in all, with a wait on the broker between them.
      retry-delay: [500, 2000]
      retryable-exceptions: {examples.orders.payments.CardDeclined: false}
      dead-letter-unhandled: true
      audit-enabled: true
  orders.paid: {group: shipping}
  orders.status: {group: billing}
