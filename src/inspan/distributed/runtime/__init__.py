"""How a call is validated, compared between ranks, queued, and run on a transport."""
