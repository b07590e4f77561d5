"""Layouts: each turns a folder into a table of cases, without reading any pixels."""
