"""Markers that let a consumer apply a message once, however often it arrives."""
