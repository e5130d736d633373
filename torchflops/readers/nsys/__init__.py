"""Nsight Systems' SQLite export, and its .nsys-rep where `nsys` can export that."""
