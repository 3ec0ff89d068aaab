"""Exactness"""
