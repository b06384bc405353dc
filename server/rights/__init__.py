"""Subjects' rights: requests, holds, erasure, retention and exports."""
