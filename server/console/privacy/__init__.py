"""The privacy officer's pages."""

from covey.server.console.privacy import consent, holds, ledger, requests, subjects

AREAS = requests.area, subjects.area, consent.area, holds.area, ledger.area
