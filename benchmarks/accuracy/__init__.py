"""Accuracy"""
