"""An order travels from FastAPI through RabbitMQ to an invoice that is written once."""
