"""The hot path: requests encoded beforehand, sent and received from callbacks on gevent's hub."""
