"""Errors, logging, registries, record schemas, remote storage and process settings."""
