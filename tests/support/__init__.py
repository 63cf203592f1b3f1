"""What the tests share: brokers to run against, a relay that breaks links, and patience."""
