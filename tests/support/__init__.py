"""Oracles and generators that the tests share. The oracles use nothing of ndlayout."""
