// The entries of a sort: a key, and the position that it came from. The host makes keys whose order
// as unsigned integers is the order wanted. Positions break ties, so no two entries are equal.

struct Entry {
    uint key;
    uint position;
    // The less significant half of a key of 64 bits, and else 0.
    uint low_key;
};

bool precedes(const Entry first, const Entry second) {
    return first.key != second.key ? first.key < second.key
        : first.low_key != second.low_key ? first.low_key < second.low_key
        : first.position < second.position;
}
