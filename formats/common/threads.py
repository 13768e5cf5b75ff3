from planfeed.formats.common.parallel import SerialWorker, threaded_map  # noqa: F401
