"""A FastAPI service whose concurrent requests share queries and transactions."""
