// Writes all fields of one batch, with a thread for each token. It does on the GPU what _fields.pyx does on the host.
//
// kernel.py puts these definitions in front:
//   Stored, Wide      the unsigned types of a token in the slot, and of a value in a field
//   SEQ_LEN, THREADS  the tokens in a row, and the threads in a block
//   PATTERNS(DO)      DO(name, type, content, holes, fill, bit) for each field of [batch_size, SEQ_LEN], as in output.py

enum Content { TOKENS, NEXT_TOKENS, POSITIONS, SEGMENTS, ONES };
enum Holes { NONE, AT_STARTS, AT_ENDS };
enum Bit { NO_BIT, OWN_BIT, NEXT_BIT };

// A line of the row table, which row_table.py describes.
struct Row {
    long long tokens, first, stop, runs_on, sample_id, source_id, loss_bits;
};

// All that is known of one place in a row.
struct Place {
    const Stored *token;
    const unsigned char *loss_bits;  // of its row
    unsigned column, position, segment;
    bool is_padding, ends_document;
};

__device__ inline Place locate(const char *slot, const Row &row, unsigned row_start, unsigned column)
{
    const unsigned *offsets = (const unsigned *)slot;
    long long low = row.first, high = row.stop;  // to the first segment that ends after this column
    while (low < high) {
        const long long middle = (low + high) / 2;
        if (offsets[middle] - row_start <= column)
            low = middle + 1;
        else
            high = middle;
    }
    Place place;
    place.token = (const Stored *)(slot + row.tokens) + column;
    place.loss_bits = (const unsigned char *)(slot + row.loss_bits);
    place.column = column;
    place.position = column - (offsets[low - 1] - row_start);
    place.segment = (unsigned)(low - row.first);
    place.is_padding = low == row.stop;
    place.ends_document = offsets[low] - row_start == column + 1 && !(row.runs_on && low == row.stop - 1);
    return place;
}

template <class Value>
__device__ inline Value value_at(const Place &place, Content content, Holes holes, long long fill, Bit bit)
{
    if (place.is_padding || (holes == AT_STARTS && place.position == 0) || (holes == AT_ENDS && place.ends_document))
        return (Value)fill;
    const unsigned followed = place.column + (bit == NEXT_BIT);
    if (bit != NO_BIT && !(place.loss_bits[followed / 8] >> followed % 8 & 1))
        return (Value)fill;
    if (content == ONES)
        return (Value)1;
    if (content == POSITIONS)
        return (Value)place.position;
    if (content == SEGMENTS)
        return (Value)(place.segment + 1);
    return (Value)place.token[content == NEXT_TOKENS];
}

#define PARAMETER(name, type, content, holes, fill, bit) , type *name
#define WRITE(name, type, content, holes, fill, bit) \
    name[row * SEQ_LEN + column] = value_at<type>(place, content, holes, fill, bit);

// `rows` are the batch's lines of the row table. The three fields that follow are null unless they are wanted.
extern "C" __global__ void make_fields(
    const char *slot,
    const Row *rows,
    long long offset_count,
    unsigned *cu_seqlens,
    long long *sample_ids,
    long long *source_ids PATTERNS(PARAMETER))
{
    const long long thread = (long long)blockIdx.x * THREADS + threadIdx.x;
    for (long long i = thread; cu_seqlens && i < offset_count; i += (long long)gridDim.x * THREADS)
        cu_seqlens[i] = ((const unsigned *)slot)[rows[0].first - 1 + i];

    const unsigned blocks_in_row = (SEQ_LEN + THREADS - 1) / THREADS;
    const unsigned column = blockIdx.x % blocks_in_row * THREADS + threadIdx.x;
    const long long row = blockIdx.x / blocks_in_row;
    if (column >= SEQ_LEN)
        return;
    if (column == 0 && sample_ids)
        sample_ids[row] = rows[row].sample_id;
    if (column == 0 && source_ids)
        source_ids[row] = rows[row].source_id;
    const Place place = locate(slot, rows[row], (unsigned)(row * SEQ_LEN), column);
    PATTERNS(WRITE)
}
