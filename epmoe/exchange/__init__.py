"""Dispatch and combine between ranks."""

from epmoe.exchange.exchange import Exchange
from epmoe.exchange.results import Dispatched
from epmoe.exchange.solo import SoloExchange
from epmoe.exchange.stand_in import StandInExchange
from epmoe.exchange.transports import TRANSPORTS

__all__ = ["TRANSPORTS", "Dispatched", "Exchange", "SoloExchange", "StandInExchange"]
