"""Tasks for a real model with tools. Each checks the calls and the facts in the answer, never its words."""

from collections.abc import Callable
from typing import NamedTuple

from pydantic import BaseModel


class Task(NamedTuple):
    request: str
    tools: list[Callable]
    check: Callable  # It is given the last answer.
    output: type | None = None
    in_parallel: bool = True


class Parcel(BaseModel):
    city: str
    days: int


def chain():
    """The second call needs the first one's result."""
    calls = []

    def find_booking(guest: str) -> str:
        """Finds the number of a guest's booking."""
        calls.append(guest)
        return "Booking number 7731"

    def get_room(booking_number: int) -> str:
        """Gets the room of a booking."""
        calls.append(booking_number)
        return "Room 305"

    def check(answer):
        assert calls == ["Lena Fischer", 7731] and "305" in answer

    # Left free, Granite is torn between waiting for the number and making one up for a second call.
    request = "Find the booking of Lena Fischer. I need its room."
    return Task(request, [find_booking, get_room], check, in_parallel=False)


def parallel():
    cities = []

    def get_temperature(city: str) -> str:
        """Gets the temperature in a city."""
        cities.append(city)
        return {"Oslo": "Oslo: 4 degrees", "Rome": "Rome: 27 degrees"}[city]

    def check(answer):
        assert sorted(cities) == ["Oslo", "Rome"] and "4" in answer

    return Task("What is the temperature in Oslo and in Rome?", [get_temperature], check)


def edit():
    """The arguments hold quotation marks, which the model must escape."""
    files = {"app.py": 'import os\nmode = "debug"\n'}

    def replace_text(path: str, old: str, new: str) -> str:
        """Replaces text in a file."""
        files[path] = files[path].replace(old, new)
        return "Replaced."

    def check(answer):
        assert files == {"app.py": 'import os\nmode = "release"\n'} and answer

    return Task('In app.py, replace `mode = "debug"` with `mode = "release"`.', [replace_text], check)


def typed():
    numbers = []

    def track_parcel(number: int) -> str:
        """Gets where a parcel is."""
        numbers.append(number)
        return "It is in Porto and arrives in 3 days."

    def check(answer):
        assert numbers == [5512] and answer == Parcel(city="Porto", days=3)

    return Task("Track parcel 5512.", [track_parcel], check, Parcel)


TASKS = [chain, parallel, edit, typed]
