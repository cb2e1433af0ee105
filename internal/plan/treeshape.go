package plan

const noParent = -1

// A treeNode is one member's place in a tree.
type treeNode struct {
	parent   int
	children []int
	depth    int
}

// binaryTree returns member's place in one of the two trees over members 0 to n-1.
//
// Both are the same search tree over the labels 1 to n, in which odd labels are the leaves. The
// second hands the labels out one member later, which swaps leaves and inner nodes.
func binaryTree(n, which, member int) treeNode {
	label := (member+n-which%n)%n + 1
	node := treeNode{parent: noParent}
	at := highestBit(n)
	for at != label {
		node.parent = at
		node.depth++
		left, right := childLabels(n, at)
		if label < at {
			at = left
		} else {
			at = right
		}
	}
	left, right := childLabels(n, label)
	for _, child := range []int{left, right} {
		if child != label {
			node.children = append(node.children, child)
		}
	}
	return node.renamed(func(label int) int { return (label - 1 + which) % n })
}

// childLabels returns the label itself in place of a child that it lacks.
func childLabels(n, label int) (left, right int) {
	reach := (label & -label) / 2
	left = label - reach
	for label+reach > n {
		reach /= 2
	}
	return left, label + reach
}

// rootedTree hangs one of the two trees over all other members below root.
func rootedTree(n, which, root, member int) treeNode {
	rest := n - 1
	var node treeNode
	if member == root {
		top := highestBit(rest)
		node = treeNode{parent: noParent, children: []int{(top - 1 + which) % rest}}
	} else {
		node = binaryTree(rest, which, (member-root-1+n)%n)
		node.depth++
		if node.parent == noParent {
			node.parent = rest // the root's number, once renamed
		}
	}
	return node.renamed(func(i int) int { return (root + 1 + i) % n })
}

func (t treeNode) renamed(name func(int) int) treeNode {
	node := treeNode{parent: noParent, depth: t.depth}
	if t.parent != noParent {
		node.parent = name(t.parent)
	}
	for _, child := range t.children {
		node.children = append(node.children, name(child))
	}
	return node
}
