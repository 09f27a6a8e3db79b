"""From a call's options to a prepared request, from that to chunks, and from those to a result."""
