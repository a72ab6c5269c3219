"""Moto's server, but that a closed shard keeps its records and takes no more, as in Kinesis."""

from collections import OrderedDict
from collections.abc import Callable
from hashlib import md5

from moto.kinesis.models import Shard, Stream
from moto.server import main


def open_shard(stream: Stream, key: str, _: str) -> Shard:
    place = int(md5(key.encode()).hexdigest(), 16)
    shards = (it for it in stream.shards.values() if it.is_open)
    return next(it for it in shards if it.starting_hash <= place <= it.ending_hash)


def moving_nothing(change: Callable[..., None]) -> Callable[..., None]:
    def changed(stream: Stream, *args: str) -> None:
        kept = {name: it.records for name, it in stream.shards.items()}
        for shard in stream.shards.values():
            shard.records = OrderedDict()
        change(stream, *args)
        for name, records in kept.items():
            stream.shards[name].records = records

    return changed


Stream.get_shard_for_key = open_shard
Stream.split_shard = moving_nothing(Stream.split_shard)
Stream.merge_shards = moving_nothing(Stream.merge_shards)
main()
