"""A request's ids come both in the feed and in its own responses, in any order between the two."""

from hypothesis import given
from hypothesis import strategies as st

from tritok.serving.engine_client.feed import FeedSubscription


@given(st.lists(st.tuples(st.sampled_from(["feed", "take", "response"]), st.integers(0, 4))))
def test_each_id_is_given_out_once_and_in_order(moves):
    ids, subscription = list(range(1000)), FeedSubscription("feed", 0)
    in_feed = in_responses = 0
    given_out = []
    for move, count in moves:
        if move == "feed":
            for token in ids[in_feed : in_feed + count]:
                subscription.add(token)
            in_feed += count
        elif move == "take":
            given_out += subscription.take()
        else:
            given_out += subscription.new_among(ids[in_responses : in_responses + count])
            in_responses += count
    assert given_out + subscription.take() == ids[: max(in_feed, in_responses)]
