"""A Flask sign-up that starts a Celery task if, and only if, it commits."""
