// Products of large matrices, for the dense layers of networks that otherwise run in torch.

#define PANEL 256  // rows of the right factor that are packed at a time

// Copies `inner` rows and `columns` columns of the right factor, from (k, column) on, and pads them with zeros.
static void pack_panel(const Product *call, Line *panel, Size k, Size inner, Size column, Size columns) {
    if (columns % LANES) memset(panel, 0, inner * sizeof(Line));
    if (call->right_transposed)
        transpose(*panel, BLOCK, call->right + column * call->inner + k, call->inner, columns, inner);
    else
        for (Size n = 0; n < inner; n++)
            memcpy(panel[n], call->right + (k + n) * call->columns + column, columns * sizeof(float));
}

// Computes up to BLOCK columns of the result. `spare` takes them first if they are not whole vectors.
static void multiply_columns(const Product *call, Size column, Line *panel, Line *spare) {
    Size columns = least(BLOCK, call->columns - column);
    bool ragged = columns % LANES;
    Matmul m = {
        .rows = call->rows, .columns = divide_up(columns, LANES) * LANES,
        .left_row = call->left_transposed ? 1 : call->inner, .left_inner = call->left_transposed ? call->rows : 1,
        .right = *panel, .right_stride = BLOCK,
        .out = ragged ? *spare : call->out + column, .out_stride = ragged ? BLOCK : call->columns,
    };
    for (Size k = 0; k < call->inner; k += PANEL) {
        m.inner = least(PANEL, call->inner - k);
        m.left = call->left + k * m.left_inner;
        m.accumulate = k > 0;
        pack_panel(call, panel, k, m.inner, column, columns);
        multiply(&m);
    }
    for (Size row = 0; ragged && row < call->rows; row++)
        memcpy(call->out + row * call->columns + column, spare[row], columns * sizeof(float));
}

int product(const Product *call) {
    if (call->rows < 1 || call->inner < 1 || call->columns < 1) return BAD_SHAPE;
    Arena arena = {0};
    Line *panel = allocate_lines(&arena, PANEL);
    Line *spare = allocate_lines(&arena, call->rows);
    uint64_t mode = flush_denormals();
    for (Size column = 0; !arena.failed && column < call->columns; column += BLOCK)
        multiply_columns(call, column, panel, spare);
    set_float_mode(mode);
    release(&arena);
    return arena.failed ? NO_MEMORY : OK;
}
