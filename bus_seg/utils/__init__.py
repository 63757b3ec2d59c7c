"""Helpers without domain knowledge: lazy imports, progress, threads and object specs."""
