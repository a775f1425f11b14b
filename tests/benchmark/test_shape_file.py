import pytest

from te_runtime.benchmark.sources import workloads
from te_runtime.benchmark.workload import Workload
from te_runtime.core.dtypes import DType

CLEAN = "name,m,n,k,dtype,layout\nCafé up,4096,128,1024,bf16,TN\ndown,16,512,64,e4m3,\n"
EXPECTED = [
    Workload(4096, 128, 1024, "Café up", DType.BF16, "TN"),
    Workload(16, 512, 64, "down", DType.E4M3),
]
SAME = {
    "clean": CLEAN,
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";").replace("4096", "4096,00"),
    "tabs": CLEAN.replace(",", "\t").replace("4096", "4,096"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "case": CLEAN.replace("name,m,n,k", "Name,M,N,K").replace("bf16,TN", "BFloat16,tn"),
    "spaces": CLEAN.replace(",", " , ").replace("é ", "é\u00a0"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n"),
    "title": '"Sizes; M N K\nSizes M N K\n\n' + CLEAN,
    "thousands": CLEAN.replace("4096", ' "4,096" ').replace("1024", "1\u202f024"),
    "spelled as floats": CLEAN.replace("4096", "4.096E+03").replace("128", "128.0"),
    "index column": "".join(f"{i or ''},{line},\n" for i, line in enumerate(CLEAN.splitlines())),
    "comment and total": CLEAN + "# end\nTotal,4112,640,1088,,",
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "shapes.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return workloads(path)

    return read


@pytest.mark.parametrize("form", SAME)
def test_a_saved_file_reads_as_a_clean_one(read, form):
    assert read(SAME[form]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("m,n,k\n4,096,8,8\n", "line 2, column 4: '8' is beyond"),
        ("m,n,k,name\n4,096,8,8\n", "line 2, column 2: n is '096'.*comma has split"),
        ("title\n\nm;n;k\n8;4.096;8\n", "line 4, column 2: n is '4.096'.*thousands or decimals"),
        ("m;n;k\n4,000;8;8\n", "line 2, column 1.*thousands or decimals"),
        ("m,n,k\n1.4E+04,8,8\n", "column 1.*rounded"),
        ("m,n,k\n8,8\n", "line 2, column 3: k is empty"),
        ("m,n,k\n8,0,8\n", "column 2: n is 0"),
        ("m,n,k\n8,-8,8\n", "column 2.*not a positive whole number"),
        ("m,n,k\n8,8,99999999999\n", "column 3.*from 1 to"),
        ("m,n,k,dtype\n8,8,8,int8\n", "column 4: dtype is 'int8'; choose from"),
        ("m,n,k,layout,groups\n8,8,8,TN,2\n", "column 4: a grouped product has no layout"),
        ("m,n,k,batch\n8,8,8,1.5\n", "column 4: batch is '1.5'"),
        ("m,n,k,batch,groups\n8,8,8,2,2\n", "column 5: a grouped product has no batch"),
        ("m,n,k,top_k\n8,8,8,2\n", "column 4: top_k .* needs groups"),
        ("m,n,k,strides\n8,8,8,16\n", "column 4: strides is '16'"),
        ("m,n,k,epilogue\n8,8,8,tanh\n", "column 4: epilogue is 'tanh'"),
        ("m,n,k\n8,8,8\n#REF!,8,8\n", "line 3, column 1: m is '#REF!'"),
        ("m,n,k,M\n8,8,8,8\n", "line 1, column 4: m is in the header twice"),
        ("m,n,k,dtpye\n8,8,8,f16\n", "line 1, column 4: 'dtpye'.*dtype"),
        ('m,n,k,name\n8,8,8,"a\n9,9,9,b\n', "line 2, column 4: a quote is not closed"),
        ("m,n\n8,8\n", "line 1: the header has no column k"),
        ("8,8,8\n", "no header"),
        ("m,n,k\n", "no shapes"),
        (b"PK\x03\x04\x14\x00", "workbook"),
        ("m,n,k\n8,8,8\n".encode("utf-16")[:-1], "cut short"),
        pytest.param("m,n,k,name\n8,8,8," + "x" * 201, "column 4.*limit is 200", id="long name"),
        pytest.param("m,n,k\n" + "8,8,8\n" * 10_001, "limit of 10,000", id="many rows"),
        pytest.param("m,n,k\n" + "\n" * 2**20, "limit of 1 MiB", id="large"),
    ],
)
def test_what_is_unclear_is_refused_with_its_place(read, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_other_columns_are_ignored_aloud(read):
    content = "k,batch,n,m,groups,Time (us),layer,transa,seq_len\n3,1,2,1,4,9,mlp,,7"
    with pytest.warns(UserWarning, match=r"time \(us\).*layer"):
        assert read(content) == [Workload(1, 2, 3, groups=4, batch=1)]


@pytest.mark.parametrize(
    ("heading", "cell", "cause"),
    [
        *((name, "12", "a batch") for name in ("Batch Size", "numBatches")),
        *((name, "8", "groups") for name in ("G", "num_experts", "group count")),
        *(
            (name, "1", "a layout")
            for name in ("a_t", "transB", "trans_a", "opA", "lda", "B major")
        ),
        *((name, "x", "a type") for name in ("precision", "A", "a_type", "acc_dtype", "data type")),
        *((name, "x", "an epilogue") for name in ("beta", "epilog", "scale", "has_bias")),
        *((name, "true", "a layout") for name in ("transpose_lhs", "transpose_rhs")),
        ("lhs_transposed", "1", "a layout"),
        *((name, "8", "groups") for name in ("num_local_experts", "local_experts")),
        ("b_size", "4", "a batch"),
        ("act", "gelu", "an epilogue"),
        ("format", "FP16", "a dtype"),
        ("form", "nt", "a layout"),
    ],
)
def test_a_column_that_changes_the_product_is_refused(read, heading, cell, cause):
    with pytest.raises(ValueError, match=f"line 3, column 4: {heading} is '{cell}'.*{cause}"):
        read(f"m,n,k,{heading}\n8,8,8,\n8,8,8,{cell}\n")


@pytest.mark.parametrize(
    ("heading", "cell"), [("time_per_batch", "3.5"), ("batch_ms", "2"), ("batch_size", "1.0")]
)
def test_a_column_that_leaves_the_product_alone_is_ignored(read, heading, cell):
    with pytest.warns(UserWarning, match=heading):
        assert read(f"m,n,k,{heading}\n8,8,8,{cell}\n") == [Workload(8, 8, 8)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize("name", ["é", "ÀÉÎÕÜ", "µs ±1"])
def test_a_name_that_is_unlike_prose_keeps_its_letters(read, name, encoding):
    assert read(f"m,n,k,name\n8,8,8,{name}\n".encode(encoding))[0].name == name


@pytest.mark.parametrize("heading", ["B", "batch", "batch_count"])
def test_a_batch_count(read, heading):
    assert read(f"{heading},M,N,K\n12, 3, 96, 256") == [Workload(3, 96, 256, batch=12)]
