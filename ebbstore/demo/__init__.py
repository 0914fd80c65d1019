"""A scripted agent on a real store. It needs no network and no key."""
