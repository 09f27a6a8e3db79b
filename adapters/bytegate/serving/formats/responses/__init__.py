"""OpenAI's Responses API."""

from bytegate.serving.formats.responses.request import read_request as read_request
