from tests.capture.shop import open_shop, shop, shops  # noqa: F401
