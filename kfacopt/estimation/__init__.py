"""Estimates the curvature from A and B, independently of hooks, schedules and update rules."""
