from contextlib import ExitStack

import pytest
from gevent import GreenletExit

from loadgen.clients.control import ServerClient
from loadgen.clients.region_guard import guarding
from loadgen.clients.shared_memory import Region
from loadgen.wire.access import Access
from loadgen.wire.address import parse_url


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, GreenletExit])
def test_a_region_whose_removal_is_interrupted_is_taken_back(triton, interruption):
    class Interrupted(ServerClient):
        def unregister_memory(self, kind, name):
            raise interruption

    server = Interrupted(parse_url(triton.http_url))
    with pytest.raises(interruption), ExitStack() as cleanup:
        cleanup.enter_context(guarding([triton.http_url], Access(), "system"))
        region = Region("system", [server], cleanup, (0, None), bytes(64))
        assert region.name in server.regions("system")
    assert region.name not in server.regions("system")
