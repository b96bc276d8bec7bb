"""This package steps envs that live in torch, and keeps what they give on their device. None of it is public."""
