"""Defines the `farm` command. It only parses arguments and prints; the packages below it do the work."""
